"""Names in rules, where the tools are known only with each call."""

import pytest

from middlewares import approval, authorize, check_args
from pipeline import Hooks
from pipeline.runtime import Spelling


def asking(*names, **options):
    return Spelling(Hooks(tool=[approval(names)], **options))


@pytest.mark.parametrize(
    ("typed", "tool"),
    [
        *[(typed, "refund") for typed in ("refnd", "refunds", "rfeund", "refumd", "Refun")],
        *[(typed, "send_mail") for typed in ("sendMail", "send mail", "send_email", "snd_*")],
        ("pya", "pay"),
    ],
)
def test_a_slip_is_refused_each_time(typed, tool):
    spelling = asking(typed)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"Did you mean '{tool}'"):
            spelling.check(["look", tool])


@pytest.mark.parametrize(
    ("named", "tool"),
    [
        ("refund", "refund_status"),
        ("set_user", "get_user"),
        ("lock", "look"),
        ("lock_door", "unlock_door"),
        ("deploy_v2", "deploy_v1"),
        ("delete_*", "deleted_files"),
        ("REFUND", "refund"),
        ("pay*", "parse_invoice"),
        ("send*", "sentiment"),
        ("*send*", "closed_tickets"),
        ("pay", "play"),
        ("sell", "shell"),
    ],
)
def test_another_name_is_not(named, tool):
    assert asking(named).check([tool]) is None


def test_a_name_that_is_real_waived_or_beside_the_right_one_is_not():
    seen = asking("delete_users")
    seen.check(["delete_users"])
    known = Spelling(Hooks(tool=[approval(["delete_users"])]), ["delete_users"])
    waived = asking("delete_users", waive=["approval-names-delete_users"])
    for spelling in seen, known, waived, asking("delete_users", "delete_user"):
        assert spelling.check(["delete_user"]) is None


@pytest.mark.parametrize(
    "layer", [authorize({"refnd": ["a"]}), check_args("refnd", allow={"n": [1]})]
)
def test_any_layer_that_names_tools_is_checked(layer):
    with pytest.raises(ValueError, match="refund"):
        Spelling(Hooks(tool=[layer])).check(["refund"])
