"""What a streamed run yields."""

from typing import TYPE_CHECKING, Any, TypeAlias, final

from attrs import frozen
from returns.result import Result

from pipeline.values.failures import HookError
from pipeline.values.payloads import Reply


class _Unsealed:
    __slots__ = ("agent_name", "message_id", "text")


@final
@frozen(init=False, weakref_slot=False)
class TextChunk(_Unsealed):
    """A piece of a model message. `ctx.send` fills in whose it is."""

    text: str
    agent_name: str
    message_id: str

    def __new__(cls, text: str, agent_name: str = "", message_id: str = "") -> "TextChunk":
        # Streams make many, and setting fields costs a fraction as much before they are frozen.
        chunk: Any = _Unsealed()
        chunk.text, chunk.agent_name, chunk.message_id = text, agent_name, message_id
        chunk.__class__ = cls
        return chunk  # type: ignore[no-any-return]

    if TYPE_CHECKING:  # For `evolve`.

        def __init__(self, text: str, agent_name: str = "", message_id: str = "") -> None: ...

    def __getnewargs__(self) -> tuple[str]:
        return (self.text,)


@frozen
class ToolStarted:
    """A call got past the tool stack, and its tool is starting."""

    name: str
    call_id: str
    agent_name: str


@frozen
class ToolFinished:
    """A tool that had started has returned (`ok`) or failed."""

    name: str
    call_id: str
    agent_name: str
    ok: bool


@frozen
class Done:
    """The last event. `result` is what `run` would give, and overrides the chunks."""

    result: Result[Reply, HookError]


Event: TypeAlias = TextChunk | ToolStarted | ToolFinished | Done
