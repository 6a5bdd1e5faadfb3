"""What determines an answer. These keys are stored, so a change here empties every cache."""

from collections.abc import Callable
from typing import Any, TypeAlias

from middlewares._parts.backend import caller
from middlewares._parts.conversations import extended
from middlewares._parts.digest import digest
from pipeline import Context, ModelRequest, Tool, ToolCall, incremental

Key: TypeAlias = tuple[object, ...]
MAX_TOOLSETS = 64


def key_of(
    ctx: Context, payload: ModelRequest | ToolCall, shared: bool, former: bool = False
) -> Key:
    """The key of a call or, if `former`, the one that 0.1.0 gave it.

    That release knew a call by the arguments as the model wrote them, and told less of a tool.
    """
    whose = ctx.app, None if shared else caller(ctx), ctx.agent_name
    if isinstance(payload, ToolCall):
        args = ctx.final.given if former and ctx.final else payload.args
        return *whose, payload.name, digest(args)
    options = payload.output_schema, payload.settings, payload.provider_tools
    address = str(getattr(ctx.model, "base_url", "") or "").rstrip("/")
    fingerprint = getattr(ctx.model, "fingerprint", None)
    return (
        *whose,
        payload.model,
        payload.instructions,
        _toolset(payload.tools, _as_first_released if former else _as_offered),
        "" if options == (None, {}, []) else digest(*options),
        _conversation(payload.messages)[0],
        *([digest(address, fingerprint)] if address or fingerprint else []),
    )


_conversation = incremental(extended, ("", list[str]()))


def _as_offered(tool: Tool) -> tuple[Any, ...]:
    return tool.name, tool.description, tool.schema


def _as_first_released(tool: Tool) -> tuple[Any, ...]:
    reword = getattr(tool.handler, "as_first_released", None)
    return _as_offered(reword(tool) if reword else tool)


# An agent offers the same tools in every request. Holding them keeps their ids from being reused.
_toolsets: dict[tuple[object, ...], tuple[str, tuple[Tool, ...]]] = {}


def _toolset(tools: tuple[Tool, ...], described: Callable[[Tool], object]) -> str:
    ids = described, *map(id, tools)
    if (known := _toolsets.get(ids)) is None:
        if len(_toolsets) >= MAX_TOOLSETS:
            _toolsets.clear()
        known = _toolsets[ids] = digest(*map(described, tools)), tools
    return known[0]
