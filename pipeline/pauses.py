"""What a paused run waits for, and the answers that `resume` takes."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from pipeline.frozen import freeze_mapping
from pipeline.messages import ToolCall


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

    @property
    def kind(self) -> Literal["approval", "credential"]:
        """Whether this waits for a verdict, or for the secret that `credential` names."""
        return "approval" if self.credential is None else "credential"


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
