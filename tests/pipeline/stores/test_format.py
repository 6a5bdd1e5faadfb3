"""What is on disk: old databases open, newer and foreign ones are left alone."""

import sqlite3
import time
from contextlib import closing

import pytest

from pipeline import Approve, Artifact, StoreError
from pipeline.stores import SQLStore
from pipeline.stores.base import Stored
from tests.pipeline.samples import AWKWARD, CONVERSATION
from tests.pipeline.stores.samples import DUMP, JOURNAL, KEY, PAUSE, execute, restore
from tests.pipeline.stores.workers import bank, careful_bank, lines


@pytest.fixture
def version1(database_url):
    restore(database_url, DUMP["rows"])
    return database_url


def contents(url):
    return {table: execute(url, f"SELECT * FROM {table}") for table in DUMP["rows"]}


async def test_a_version_1_database_opens(version1):
    store = SQLStore(version1)
    state = {"app:a": 1, "user:u": [2.5], "s": {"k": AWKWARD}}
    assert await store.load(KEY) == Stored(CONVERSATION, state, "a", JOURNAL, PAUSE)
    assert await store.sessions(*KEY[:2]) == [KEY.session_id]
    assert [await store.load_artifact(KEY, name, None) for name in ("f", "user:f")] == [
        Artifact("f", "é", "text/plain", {"k": 1}),
        Artifact("user:f", b"\0\xff", "image/png"),
    ]
    (hit,) = await store.search_memory(KEY._replace(session_id="later"), "DEJA", 5)
    assert hit.text == "Déjà vu."


async def test_a_turn_that_paused_in_version_1_resumes(version1, tmp_path):
    runner = careful_bank(version1, tmp_path / "ledger")
    (pending,) = await runner.pending()
    assert (await runner.resume({pending.id: Approve()})).unwrap().text == "ok"
    assert lines(tmp_path / "ledger") == ["A"]


async def test_a_pause_of_version_1_is_found_by_its_id_beside_a_damaged_one(version1):
    damaged = "('x', 'x', 'x', :junk, 1, :junk, 1, 1)"
    execute(version1, f"INSERT INTO hookstack_sessions VALUES {damaged}", {"junk": b"junk"})
    assert await SQLStore(version1).find_pending(KEY.app, "p2") == KEY


async def test_deleting_the_users_leaves_only_the_apps_state(version1):
    store = SQLStore(version1)
    await store.delete_user(*KEY[:2])
    await store.delete_user("default", "default")
    left = {table: len(rows) for table, rows in contents(version1).items() if rows}
    assert left == {"hookstack_format": 1, "hookstack_state": 1}


@pytest.mark.parametrize("already_open", [False, True])
async def test_a_newer_format_is_refused_and_untouched(version1, already_open):
    runner = bank(version1, None)
    if already_open:
        await runner.session()
    execute(version1, "UPDATE hookstack_format SET version = 2")
    before = contents(version1)
    failure = (await runner.run("hi")).failure()
    assert type(failure) is StoreError
    assert "version 2" in failure.message and "Upgrade" in failure.message
    with pytest.raises(StoreError, match="version 2"):
        await runner.delete_user(user_id="default")
    assert contents(version1) == before


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (b'{"version": 2, "value": "secret"}', "version 2"),
        (b"secret\xff", "damaged"),
        (b'{"version": 1, "value": "secret"}', "damaged"),
    ],
)
@pytest.mark.parametrize("column", ["messages.body", "sessions.status", "state.body"])
async def test_a_row_that_cannot_be_read_stops_only_its_session(sqlite_url, column, body, problem):
    (await bank(sqlite_url, None).run("hi", state={"k": 1})).unwrap()
    execute(sqlite_url, "UPDATE hookstack_{} SET {} = :b".format(*column.split(".")), {"b": body})
    before, runner = contents(sqlite_url), bank(sqlite_url, None)
    failure = (await runner.run("hi")).failure()
    assert type(failure) is StoreError and problem in failure.message
    assert "secret" not in failure.message and contents(sqlite_url) == before
    (await runner.run("hi", session_id="other")).unwrap()
    await runner.delete_session(session_id="default")
    (await runner.run("hi")).unwrap()


@pytest.mark.parametrize("content", [b"\n", b"notes\n", bytes(5000), b"SQLite format 3\0" * 500])
async def test_a_file_that_is_no_database_is_left_alone(tmp_path, content):
    (path := tmp_path / "notes.txt").write_bytes(content)
    runner = bank(f"sqlite:///{path}", None)
    failure = (await runner.run("hi")).failure()
    assert type(failure) is StoreError
    assert "not a database" in failure.message and str(path) in failure.message
    assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]
    path.unlink()
    (await runner.run("hi")).unwrap()


async def test_not_one_byte_of_a_newer_file_changes(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "new.db")) as connection:
        connection.executescript("CREATE TABLE hookstack_format AS SELECT 2 AS version")
    before = path.read_bytes()
    assert "version 2" in str((await bank(f"sqlite:///{path}", None).run("hi")).failure())
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


async def test_sessions_and_messages_say_when_they_were_written(version1):
    began = time.time()
    (await bank(version1, None).run("hi")).unwrap()
    query = "SELECT count(*) AS n FROM hookstack_{} WHERE written_at BETWEEN :began AND :now"
    for table, count in [("sessions", 1), ("messages", 5)]:  # Three are of the paused turn.
        found = execute(version1, query.format(table), {"began": began, "now": time.time()})
        assert found == [{"n": count}]


async def test_a_later_release_may_add_columns(version1, tmp_path):
    for table in DUMP["rows"].keys() - {"hookstack_passages"}:  # FTS5 takes no new column.
        execute(version1, f"ALTER TABLE {table} ADD COLUMN later TEXT")
    assert (await bank(version1, tmp_path / "ledger").run("pay A")).unwrap().text == "ok"
    assert await SQLStore(version1).save_artifact(KEY, Artifact("f", "", "")) == 1


async def test_other_tables_in_the_database_are_kept(database_url):
    execute(database_url, "CREATE TABLE sessions AS SELECT 1 AS theirs")
    (await bank(database_url, None).run("hi")).unwrap()
    assert execute(database_url, "SELECT * FROM sessions") == [{"theirs": 1}]
