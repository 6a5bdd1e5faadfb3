"""What a streamed run yields."""

from typing import TypeAlias

from attrs import frozen
from returns.result import Result

from pipeline.failures import HookError
from pipeline.payloads import Reply


@frozen
class TextChunk:
    """A piece of a model message. `ctx.send` fills in whose it is."""

    text: str
    agent_name: str = ""
    message_id: str = ""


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
