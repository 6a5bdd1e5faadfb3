"""Keeps the tools that a user may not call out of the model's request."""

from collections.abc import Mapping
from typing import Any

from attrs import evolve
from returns.result import Failure

from middlewares._parts.access import Rules, read_rules
from pipeline import (
    Context,
    Crashed,
    Handler,
    Layer,
    ModelRequest,
    ModelResponse,
    Outcome,
    Tool,
    ToolError,
    describe,
    streaming,
)

__all__ = ["hide_tools"]

_CHOICES = ("tool_choice", "tool_config", "toolConfig")


def hide_tools(rules: Rules) -> Layer[ModelRequest, ModelResponse]:
    """Offer the model only the tools that `rules` allow, provider tools included.

    `rules` are those of `authorize`, and a predicate gets `(ctx, tool)`. A provider tool is named
    by its "type" or else by its key, such as "google_search". A model can still guess the name of
    a hidden tool of yours, so put `authorize` on the `tool` stack too.
    """
    permits, options = read_rules("hide_tools", rules)

    @describe("hide_tools", options, points=["model"], roles=["policy", "tool_filter"])
    @streaming
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        at_provider = [(spec, _as_tools(spec)) for spec in request.provider_tools]
        hidden = set()
        for tool in (*request.tools, *(tool for _, tools in at_provider for tool in tools)):
            allowed = await permits(ctx, tool, _is_handoff(tool))
            if isinstance(allowed, Crashed):
                return Failure(allowed)
            if not allowed:
                hidden.add(tool.name)
        if hidden:
            request = evolve(
                request,
                tools=[tool for tool in request.tools if tool.name not in hidden],
                provider_tools=[
                    spec for spec, tools in at_provider if hidden.isdisjoint(t.name for t in tools)
                ],
                settings=_settings(request.settings, hidden),
            )
        return await next(ctx, request)

    return layer


def _is_handoff(tool: Tool) -> bool:
    # The name alone would not do: a bank may well have a tool named transfer_to_savings.
    return bool(tool.metadata.get("handoff"))


def _not_naming(setting: Any, hidden: set[str]) -> Any:
    """A setting that chooses among tools, without the hidden ones; `None` if none is left."""
    if isinstance(setting, str):
        return None if setting in hidden else setting
    if isinstance(setting, list):
        kept = [it for it in (_not_naming(item, hidden) for item in setting) if it is not None]
        return kept if kept or not setting else None
    if isinstance(setting, dict):
        items = {
            key: _not_naming(item, hidden) for key, item in setting.items() if item is not None
        }
        return None if None in items.values() else items
    return setting


def _settings(settings: Mapping[str, Any], hidden: set[str]) -> dict[str, Any]:
    choices = {key: _not_naming(settings[key], hidden) for key in _CHOICES if key in settings}
    return {
        key: it for key, it in {**settings, **choices}.items() if choices.get(key, 0) is not None
    }


def _as_tools(spec: Mapping[str, Any]) -> list[Tool]:
    """The tools that one entry of `provider_tools` turns on, for the rules to judge."""
    names = [str(spec["type"])] if "type" in spec else spec
    return [Tool(name, "", {}, _at_provider, metadata={"provider": spec}) for name in names]


def _at_provider(ctx: Context, call: object) -> ToolError:
    return ToolError("This tool runs at the provider.")
