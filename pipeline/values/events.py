"""What a streamed run yields."""

from typing import TypeAlias

from attrs import frozen
from returns.result import Result

from pipeline.values.failures import HookError
from pipeline.values.messages import TextChunk
from pipeline.values.payloads import Reply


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
