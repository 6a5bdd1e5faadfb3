"""Requests to and from google-genai's types. Importing this imports the SDK.

`from_x` gives our value and `to_x` gives theirs. Each takes `like`, the value that its input was
converted from, so that after a round trip whatever was not edited is exactly as it was.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve
from google.genai import types
from pydantic import TypeAdapter
from returns.result import Failure

from pipeline.core.layer import Outcome
from pipeline.models.gemini_parts import dump, from_contents
from pipeline.values.failures import ToolError
from pipeline.values.frozen import EMPTY, thaw
from pipeline.values.messages import ToolCall
from pipeline.values.payloads import ModelRequest, Tool

Config = types.GenerateContentConfig

# A request has fields of its own for the first four. The rest steer the SDK, and may hold keys.
_NOT_SETTINGS = {
    *("system_instruction", "tools", "response_schema", "response_json_schema"),
    *("http_options", "automatic_function_calling", "should_return_http_response"),
}


def from_request(
    model: str,
    contents: Iterable[types.Content],
    config: Config | None = None,
    like: ModelRequest | None = None,
) -> ModelRequest:
    """Our form of a call to `generate_content`."""
    config = config or Config()
    declared, provider_tools = _read_tools(config)
    request = ModelRequest(
        from_contents(contents, like.messages if like else ()),
        _text(config.system_instruction),
        [tool for tool, _ in declared],
        _schema(config.response_json_schema or config.response_schema),
        model,
        dump(config, exclude=_NOT_SETTINGS),
        provider_tools,
    )
    if like is None:
        return request
    before = from_request(model, (), to_config(like))
    own = dict(zip(before.tools, like.tools, strict=True))
    unedited = {
        name: getattr(like, name)
        for name in ("output_schema", "settings", "provider_tools")
        if getattr(request, name) == getattr(before, name)
    }
    return evolve(request, tools=[own.get(tool, tool) for tool in request.tools], **unedited)


def to_config(request: ModelRequest, like: Config | None = None) -> Config:
    """All of a request but its messages and model.

    Settings that Gemini does not have are left out, as they may be meant for another provider.
    """
    like = like or Config()
    before = from_request("", (), like)
    changes: dict[str, Any] = {}
    for name in Config.model_fields.keys() & {*request.settings, *before.settings}:
        if (value := request.settings.get(name)) != before.settings.get(name):
            changes[name] = getattr(Config.model_validate({name: thaw(value)}), name)
    if request.instructions != before.instructions:
        changes["system_instruction"] = request.instructions or None
    if (request.tools, request.provider_tools) != (before.tools, before.provider_tools):
        changes["tools"] = _write_tools(request, dict(_read_tools(like)[0])) or None
    if (schema := request.output_schema) != before.output_schema:
        changes["response_schema"], changes["response_json_schema"] = None, thaw(schema)
        changes["response_mime_type"] = None if schema is None else "application/json"
    return like.model_copy(update=changes)


def _text(instruction: Any) -> str:
    if isinstance(instruction, types.Content):
        instruction = instruction.parts
    if isinstance(instruction, list):
        return "\n\n".join(filter(None, map(_text, instruction)))
    return instruction if isinstance(instruction, str) else getattr(instruction, "text", "") or ""


def _schema(schema: Any) -> Mapping[str, Any] | None:
    if isinstance(schema, types.Schema):
        return dump(schema.json_schema, by_alias=True)
    if schema is None or isinstance(schema, Mapping):
        return schema
    return TypeAdapter(schema).json_schema()


def _declared_only(ctx: object, call: ToolCall) -> Outcome[Any]:
    return Failure(ToolError(f"{call.name} is only declared here. Its owner runs it."))


def _read_tools(config: Config) -> tuple[list[tuple[Tool, Any]], list[dict[str, Any]]]:
    """Each function with the declaration or callable behind it, and the provider's tools."""
    declared: list[tuple[Tool, Any]] = []
    provider_tools = []
    for entry in config.tools or ():
        if isinstance(entry, types.Tool):
            declared += [(_tool(it), it) for it in entry.function_declarations or ()]
            if rest := dump(entry, exclude={"function_declarations"}):
                provider_tools.append(rest)
        elif callable(entry):
            declaration = types.FunctionDeclaration.from_callable_with_api_option(
                callable=entry, use_json_schema=True
            )
            declared.append((_tool(declaration), entry))
    return declared, provider_tools


def _tool(it: types.FunctionDeclaration) -> Tool:
    schema = _schema(it.parameters_json_schema or it.parameters) or EMPTY
    return Tool(it.name or "", it.description or "", schema, _declared_only)


def _write_tools(request: ModelRequest, sources: Mapping[Tool, Any]) -> list[Any]:
    functions = [
        (sources and sources.get(tool))
        or types.FunctionDeclaration(
            name=tool.name,
            description=tool.description,
            parameters_json_schema=thaw(tool.schema) or None,
        )
        for tool in request.tools
    ]
    declarations = [it for it in functions if not callable(it)]
    return [
        *([types.Tool(function_declarations=declarations)] if declarations else []),
        *filter(callable, functions),
        *(types.Tool.model_validate(thaw(it)) for it in request.provider_tools),
    ]
