"""Restricts or rewrites the arguments of one tool."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias

from attrs import evolve
from returns.result import Failure

from middlewares._parts.access import Predicate, verdict
from middlewares._parts.options import (
    check_function,
)
from middlewares._parts.screening import leaves
from middlewares._parts.terms import Terms, folded
from pipeline import (
    Context,
    Crashed,
    Denied,
    Handler,
    Layer,
    Outcome,
    ToolCall,
    ToolResult,
    as_async,
    describe,
    matches,
    streaming,
    thaw,
)

__all__ = ["check_args"]

_Rules: TypeAlias = Mapping[str, Iterable[str | float | bool | None] | Predicate]
_Rewrite: TypeAlias = Callable[
    [Any, dict[str, Any]], Awaitable[Mapping[str, Any]] | Mapping[str, Any]
]
_Next: TypeAlias = Handler[ToolCall, ToolResult]


def check_args(
    tool: str,
    *,
    allow: _Rules | None = None,
    deny: _Rules | None = None,
    rewrite: _Rewrite | None = None,
) -> Layer[ToolCall, ToolResult]:
    """Deny calls of `tool` by the values of their arguments, or rewrite those arguments.

    A rule is a list of values, or a predicate of `(ctx, value)`. It judges the value that the
    tool will get, after defaults and coercion.

    Args:
        tool: The tool's name in any case, or a pattern such as "send_*". Calls of other tools pass.
        allow: For each argument, all that it may be. Case and spacing make no difference.
        deny: For each argument, what it may not be. Text is searched as `guardrail` does it.
        rewrite: A function of `(ctx, args)` that gives the new arguments. It gets a plain copy.
    """
    if not isinstance(tool, str) or not tool.strip():
        raise TypeError('check_args takes a tool\'s name first, as in check_args("pay", deny=...).')
    if (rewrite is None) == (not allow and not deny):
        raise ValueError(
            "check_args takes `allow` or `deny`, or else `rewrite`. To do both, use two layers, "
            "and list the one that rewrites first."
        )
    return (
        _restricting(tool, allow or {}, deny or {})
        if rewrite is None
        else _rewriting(tool, rewrite)
    )


def _rewriting(tool: str, rewrite: _Rewrite) -> Layer[ToolCall, ToolResult]:
    check_function(rewrite, "`rewrite`", "ctx", "args")

    @describe(
        "check_args",
        {"tool": tool, "rewrite": True},
        points=["tool"],
        roles=["rewriter"],
        tools=[tool],
    )
    @streaming
    async def layer(ctx: Context, call: ToolCall, next: _Next) -> Outcome[ToolResult]:
        if not matches(call.name, tool):
            return await next(ctx, call)
        args = await as_async(rewrite)(ctx, thaw(call.args))
        if not isinstance(args, Mapping):
            message = f"`rewrite` returned {type(args).__name__}. Expected a dict of arguments."
            return Failure(Crashed(message, layer="check_args"))
        return await next(ctx, evolve(call, args=args))

    return layer


def _restricting(tool: str, allow: _Rules, deny: _Rules) -> Layer[ToolCall, ToolResult]:
    if not (isinstance(allow, Mapping) and isinstance(deny, Mapping)):
        raise TypeError('`allow` and `deny` are dicts by argument, such as {"city": ["Paris"]}.')
    rules = [
        (name, _predicate(name, rule, allowing), allowing)
        for allowing, table in ((True, allow), (False, deny))
        for name, rule in table.items()
    ]

    @describe(
        "check_args",
        {"tool": tool, "arguments": sorted({*allow, *deny})},
        points=["tool"],
        roles=["policy"],
        tools=[tool],
    )
    @streaming
    async def layer(ctx: Context, call: ToolCall, next: _Next) -> Outcome[ToolResult]:
        if not matches(call.name, tool):
            return await next(ctx, call)
        schema = ctx.tool.schema if ctx.tool and ctx.tool.name == call.name else {}
        declared = schema.get("properties", {})
        for name, fits, allowing in rules:
            if name not in declared and schema.get("additionalProperties") is False:
                if call.name.casefold() != tool.casefold() and not allowing:
                    continue  # Of the tools that fit a pattern, some may lack the argument.
                # A misspelt rule would otherwise never deny anything.
                message = (
                    f"check_args has a rule for {name!r}, but {call.name} takes {[*declared]}."
                )
                return Failure(Crashed(message, layer="check_args"))
            value = call.args.get(name, ...)
            matched = value is not ... and await verdict("check_args", fits, ctx, value)
            if isinstance(matched, Crashed):
                return Failure(matched)
            if matched is not allowing:
                return Failure(Denied(f"This value of `{name}` is not allowed for {call.name}."))
        return await next(ctx, call)

    return layer


def _predicate(name: str, rule: Any, allowing: bool) -> Predicate:
    if isinstance(rule, str | Mapping) or not isinstance(rule, Iterable):
        check_function(rule, f"Unless it is a list, the rule for {name!r}", "ctx", "value")
        return rule  # type: ignore[return-value]
    listed = list(rule)
    if not all(isinstance(value, str | int | float | None) for value in listed):
        raise TypeError(f"The list for {name!r} holds text, numbers and bools. Use a predicate.")
    texts = [value for value in listed if isinstance(value, str)]
    is_constant = _among([value for value in listed if not isinstance(value, str)])
    if allowing:
        names = frozenset(map(folded, texts))
        return lambda _, value: all(
            is_constant(item) or (isinstance(item, str) and folded(item) in names)
            for item in (value if isinstance(value, list) and value else [value])
        )
    terms = Terms(texts)
    return lambda _, value: any(
        is_constant(leaf) or (leaf is not None and terms.find([str(leaf)]) is not None)
        for leaf in leaves(value)
    )


def _among(constants: list[Any]) -> Callable[[Any], bool]:
    """Compares as a typed tool will read the value: to it, "13" is 13 and "yes" is True."""
    from pydantic import TypeAdapter, ValidationError

    kinds: set[Any] = {bool if isinstance(it, bool) else int | float | None for it in constants}
    readers = [TypeAdapter[Any](kind).validate_python for kind in kinds]
    known = frozenset(constants)

    def reads_as_known(read: Callable[[Any], Any], value: Any) -> bool:
        try:
            return read(value) in known
        except ValidationError:
            return False

    return lambda value: any(reads_as_known(read, value) for read in readers)
