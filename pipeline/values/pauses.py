"""What a paused run waits for, and the answers that `resume` takes."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from pipeline.values.failures import HookError
from pipeline.values.frozen import freeze_mapping
from pipeline.values.messages import ToolCall

# A place in the tree of calls that a turn makes. It is the same when the turn is resumed.
Path: TypeAlias = tuple[int | str, ...]


@frozen
class Pending:
    """One thing that waits for a person. `call` is `None` when no tool call is involved."""

    id: str
    call: ToolCall | None
    reason: str
    credential: str | None = None
    agent_name: str = ""
    user_id: str = ""
    session_id: str = ""
    expires_at: float | None = None  # Seconds since the epoch.

    @property
    def kind(self) -> Literal["approval", "credential"]:
        """Whether this waits for a verdict, or for the secret that `credential` names."""
        return "approval" if self.credential is None else "credential"


@frozen(auto_exc=False)
class Paused(HookError):
    """The run waits for a person. `call` is what they are shown: by default, the model's call.

    `credential` names a secret that is being asked for. An answer that comes over `expires` seconds
    later counts as a `Reject`. The runtime fills in `pending`.
    """

    call: ToolCall | None = field(default=None, kw_only=True, repr=False)
    credential: str | None = field(default=None, kw_only=True)
    expires: float | None = field(default=None, kw_only=True, repr=False)
    pending: tuple[Pending, ...] = field(default=(), kw_only=True, eq=False, repr=False)


@frozen
class Approve:
    """Let the call run as it was shown."""

    by: str = field(default="", kw_only=True)


@frozen
class Reject:
    """Never run the call. The model is told `reason`."""

    reason: str = ""
    by: str = field(default="", kw_only=True)


@frozen
class Edit:
    """Run the call with these arguments in place of all its own. The model is told so."""

    args: Mapping[str, Any] = field(converter=freeze_mapping)
    by: str = field(default="", kw_only=True)


@frozen
class Provide:
    """Supply a credential. It goes to the runner's credential store, and nowhere else."""

    secret: str = field(repr=False)
    by: str = field(default="", kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.secret, str) or not self.secret:
            raise ValueError("A credential must be a non-empty str. To refuse, use Reject().")


Decision: TypeAlias = Approve | Reject | Edit


@frozen
class Decided:
    """A person's decision, with the call and the reason that they were shown.

    In a test's context, `reason` is `None`: the decision answers whatever is asked.
    """

    decision: Decision
    call: ToolCall | None
    reason: str | None = None
