"""Lets an action run unasked only if its important arguments came from someone trusted.

Two things are tracked. *What the model has read* is found in the history, and noted in the state,
which outlasts any filter on the history. *What vouches for a value* is looked up in the history
alone, so that the state holds no copy of what was said.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from attrs import frozen
from returns.result import Failure, Success

from middlewares._parts.digest import digest
from middlewares._parts.mentions import Mentions, Value, canonical, is_number, leaves, links
from middlewares._parts.options import check_choice, given, read_names
from middlewares._parts.turns import turn_key
from pipeline import (
    Context,
    Denied,
    Handler,
    Hooks,
    Media,
    Message,
    ModelRequest,
    ModelResponse,
    Opaque,
    Outcome,
    Paused,
    Reject,
    Set,
    Tool,
    ToolCall,
    ToolResult,
    describe,
    incremental,
    matches,
    streaming,
)

__all__ = ["provenance"]

_READ = "private:provenance:read:"
_AGENT = "private:provenance:agent:"
_APPROVED = "private:provenance:approved:"
_SHARED_SCOPES = ("user:", "app:")
_HEADING = "This call may not be what the user wants."  # It tells our pauses from those of others.
_RELAYED = "For context: below is a transcript"  # How ADK starts what another agent did.
_INSTRUCTION = "<<<BEGIN_SYSTEM_INSTRUCTION>>>"  # ADK may send instructions as the user.
_MOST_VALUES = 1000
_MOST_DOUBTS = 10
_LONGEST_SHOWN = 300


def provenance(
    *,
    trusted: Mapping[str, Literal[True] | Iterable[str]] | None = None,
    reads: Iterable[str] = (),
    actions: Mapping[str, Iterable[str]] | None = None,
    user_only: Mapping[str, Iterable[str]] | None = None,
    private: Iterable[str] = (),
    otherwise: Literal["ask", "deny"] = "ask",
) -> Hooks:
    """Hooks that stop instructions in a mail, a page or a file from acting. They call no model.

    Once anything untrusted has been read, an action's declared arguments, and any link in it, must
    come from the user's words, a trusted result or a call that a person approved. A tool that is
    declared nowhere is then always in doubt. Tools are given by name or by pattern.

    Args:
        trusted: Tools whose results no outsider writes, each with `True` or with those fields.
        reads: Other tools that only read. Their results are untrusted.
        actions: Tools that act or send, each with the arguments that must be vouched for. `[]`
            declares one harmless. Its result is untrusted, unless it is in `trusted` too.
        user_only: Actions, each with the arguments for which only the user's own words will do.
        private: Reading tools whose results must not leave. After one, every action is in doubt.
        otherwise: Whether to "ask" a person about a call that is in doubt, or to "deny" it.
    """
    check_choice(("ask", "deny"), otherwise=otherwise)
    declared = _Declared(
        _read_table("trusted", trusted, '{"contacts": True, "orders": ["id"]}'),
        read_names(reads, '`reads` must be a list of names, such as ["read_mail"].'),
        _read_table("actions", actions, '{"send_mail": ["to", "cc"]}'),
        _read_table("user_only", user_only, '{"delete_file": ["path"]}'),
        read_names(private, '`private` must be a list of names, such as ["get_profile"].'),
    )
    rule_for = lru_cache(1024)(declared.rule_for)
    read_in = incremental(partial(_with_reads, rule_for), frozenset[_Read]())
    options = given(**{kind: list(names) for kind, names in declared._asdict().items()})
    names = dict.fromkeys(name for kind in declared for name in kind)

    def view_of(ctx: Context) -> _View:
        return _view(ctx, read_in(ctx.history))

    @describe("provenance", points=["model"])
    @streaming
    async def watch(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        for tool in request.tools:
            _check_arguments(tool, rule_for(tool.name))
        if (caller := _caller_of(ctx)) and _AGENT + caller.call.name not in ctx.state:
            await ctx.apply(Set(_AGENT + caller.call.name, True))  # Its answers vouch for nothing.
        result = await next(ctx, request)
        read = view_of(ctx).read
        if request.provider_tools:  # They run at the provider, where no layer sees their results.
            read |= {_Read("untrusted", "a tool of the provider's")}
        if read:
            await _note(ctx, read)
        return result

    @describe(
        "provenance",
        options | {"otherwise": otherwise},
        points=["tool"],
        roles=["policy"],
        tools=[*names, "*"],  # It judges undeclared ones too.
    )
    @streaming
    async def judge(
        ctx: Context, call: ToolCall, next: Handler[ToolCall, ToolResult]
    ) -> Outcome[ToolResult]:
        if isinstance(ctx.decision, Reject):
            return Failure(Denied("A person declined this call."))
        if ctx.tool and ctx.tool.metadata.get("handoff"):
            return await next(ctx, call)
        rule, view, reasons = rule_for(call.name), view_of(ctx), _approved_for(ctx, call)
        _check_arguments(ctx.tool, rule)
        # A call that paused further in is not judged again by what was read meanwhile.
        receipt = turn_key(ctx, digest(ctx.position(judge), ctx.call_id, call.name, call.args))
        passed = receipt in ctx.state or any(reason.startswith(_HEADING) for reason in reasons)
        if view.read and not passed and (doubts := _doubts(ctx, call, view, rule_for)):
            reason = " ".join([_HEADING, *doubts])
            return Failure(Paused(reason, call=call) if otherwise == "ask" else Denied(reason))

        before, result = ctx.latest().state, None
        token = _caller.set(_Caller(call, view))
        try:
            result = await next(ctx, call)
        finally:  # A tool that is cut short may have left what it read in the state.
            _caller.reset(token)
            paused = isinstance(result, Failure) and isinstance(result.failure(), Paused)
            ran = not paused and (ctx.started or isinstance(result, Success))
            if read := view.read | (rule.reads if ran else frozenset()):
                # A host's own tools write to its state behind the run's back.
                after = await ctx.apply() if ctx.host else ctx.latest()
                await _note(ctx, read, _changed(before, after.state))
        if paused:
            await ctx.apply(Set(receipt, True))
        elif reasons and isinstance(result, Success):
            targets = _targets(call, rule, ctx.tool)
            await ctx.apply(*(Set(_approval_key(ctx, target), True) for target in targets))
        return result

    return Hooks(model=[watch], tool=[judge])


# What the app declares


class _Read(NamedTuple):
    """Something that a model has been shown. `origin` is a tool's name, or a few words."""

    kind: str  # "untrusted" or "private"
    origin: str


@frozen
class _Rule:
    """All that was declared about one tool."""

    declared: bool
    acts: bool
    arguments: tuple[str, ...]  # Those that must be vouched for.
    user_only: frozenset[str]
    must_have: frozenset[str]  # The arguments that were declared under this very name.
    trusted: Any  # True, or a list of fields.
    reads: frozenset[_Read]  # What its result is.


_Rules = Callable[[str], _Rule]


class _Declared(NamedTuple):
    trusted: Mapping[str, Any]
    reads: Sequence[str]
    actions: Mapping[str, Sequence[str]]
    user_only: Mapping[str, Sequence[str]]
    private: Sequence[str]

    def rule_for(self, name: str) -> _Rule:
        """Where declarations overlap, the careful one holds, unless the tool is trusted by name."""
        trusted, reads, actions, user_only, private = (
            [pattern for pattern in kind if matches(name, pattern)] for kind in self
        )
        declared = any((trusted, reads, actions, user_only, private))
        named = list(filter(_is_name, trusted))
        trusts = [
            self.trusted[pattern]
            for pattern in named or (() if reads or actions or user_only else trusted)
        ]
        trust: Any = next((fields for fields in trusts if fields is not True), bool(trusts) or [])
        strict = [(pattern, arg) for pattern in user_only for arg in self.user_only[pattern]]
        checked = [(pattern, arg) for pattern in actions for arg in self.actions[pattern]] + strict
        kinds = {"untrusted": trust is not True, "private": private}
        return _Rule(
            declared=declared,
            acts=bool(actions or user_only) or not declared,
            arguments=tuple(dict.fromkeys(arg for _, arg in checked)),
            user_only=frozenset(arg for _, arg in strict),
            must_have=frozenset(arg for pattern, arg in checked if _is_name(pattern)),
            trusted=trust,
            reads=frozenset(_Read(kind, name) for kind, holds in kinds.items() if holds),
        )


def _is_name(pattern: str) -> bool:
    return not set(pattern) & set("*?[")


def _read_table(option: str, table: object, example: str) -> dict[str, Any]:
    advice = f"`{option}` must be a dict such as {example}."
    if table is None:
        return {}
    if not isinstance(table, Mapping):
        raise TypeError(advice)
    return {
        name: True
        if table[name] is True and option == "trusted"
        else [item.strip() for item in read_names(table[name], advice)]
        for name in read_names(table, advice)
    }


def _check_arguments(tool: Tool | None, rule: _Rule) -> None:
    """Refuse a misspelt argument, which would leave the real one unchecked."""
    if not rule.must_have or tool is None or tool.schema.get("additionalProperties"):
        return
    known = tool.schema.get("properties")
    if known and (stray := sorted(rule.must_have.difference(known))):
        raise ValueError(
            f"provenance names the argument {stray[0]!r}, which {tool.name} does not have, so "
            f"that guards nothing. Its arguments are {', '.join(known)}."
        )


# What the model has read


class _View(NamedTuple):
    """What stands behind a call: all that was read, the user's words, and every history."""

    read: frozenset[_Read]
    own: Sequence[Message]  # The history in which "user" messages are the user's.
    histories: tuple[Sequence[Message], ...]


class _Caller(NamedTuple):
    call: ToolCall
    view: _View


# The tool call under way. An agent that is used as a tool has a history of its own, and learns
# from this what the user said and what its caller had read.
_caller: ContextVar[_Caller | None] = ContextVar("hookstack_provenance", default=None)


def _caller_of(ctx: Context) -> _Caller | None:
    """The tool call that started this conversation, if one did."""
    caller = _caller.get()
    if caller and ctx.history and ctx.history[0].text in leaves(caller.call.args):
        return caller
    return None


def _view(ctx: Context, in_history: frozenset[_Read]) -> _View:
    history, read = ctx.history, in_history.union(_noted(ctx))
    if caller := _caller_of(ctx):
        outer = caller.view
        return _View(read | outer.read, outer.own, (*outer.histories, history))
    if ctx.delegated:  # There is no telling what the caller had read.
        return _View(read | {_Read("untrusted", "another agent's message")}, (), (history,))
    return _View(read, history, (history,))


def _with_reads(rule_for: _Rules, read: frozenset[_Read], message: Message) -> frozenset[_Read]:
    for result in message.tool_results:
        rule = rule_for(result.name)
        # A real tool with a handoff's name is noted in the state as it runs.
        if rule.declared or not result.name.startswith("transfer_to_"):
            read |= rule.reads
    if _is_relayed(message):
        read |= {_Read("untrusted", "a summary or another agent's message")}
    if message.role == "user" and any(isinstance(part, Media | Opaque) for part in message.parts):
        read |= {_Read("untrusted", "an attachment")}
    return read


def _is_relayed(message: Message) -> bool:
    """Whether this is a summary, or quotes another agent. Either may be in the user's name."""
    is_summary = message.provider.get("hookstack", {}).get("summary")
    return bool(is_summary) or message.text.startswith(_RELAYED)


def _is_the_users(message: Message) -> bool:
    return message.role == "user" and not _is_relayed(message) and _INSTRUCTION not in message.text


def _round(ctx: Context) -> str:
    """A name for the model message that made this call, if it made others beside it."""
    calls = ctx.history[-1].tool_calls if ctx.call_id and ctx.history else ()
    if len(calls) < 2:
        return ""
    return digest(ctx.invocation_id, ctx.agent_name, [[call.name, call.args] for call in calls])


def _noted(ctx: Context) -> Iterator[_Read]:
    state = ctx.latest().state
    for key in state:
        if key.startswith(_READ):
            # Calls made side by side were all written before any of their results was read.
            if not state[key] or state[key] != _round(ctx):
                yield _Read(*key.removeprefix(_READ).split(":", 1))
        elif key.startswith(_SHARED_SCOPES) and _mark(key) in state and _has_text(state[key]):
            yield from (_Read(kind, f"the state's {key}") for kind in state[_mark(key)])


async def _note(ctx: Context, read: frozenset[_Read], written: Iterable[str] = ()) -> None:
    """Note what the session has read, and mark the keys by which that may reach other sessions."""
    state, kinds = ctx.latest().state, {kind for kind, _ in read}
    keys = (f"{_READ}{kind}:{origin}" for kind, origin in sorted(read))
    effects = [Set(key, _round(ctx)) for key in keys if key not in state]
    shared = (key for key in (*written, *_output_keys(ctx)) if key.startswith(_SHARED_SCOPES))
    for mark in map(_mark, shared):
        if not kinds.issubset(state.get(mark, ())):
            effects.append(Set(mark, sorted(kinds.union(state.get(mark, ())))))
    if effects:
        await ctx.apply(*effects)


def _output_keys(ctx: Context) -> list[str]:
    """Where answers are stored once they have left every layer."""
    agents = list(ctx.agents.values())
    if hasattr(ctx.host, "get_invocation_context"):  # ADK has them too.
        agents.append(ctx.host.get_invocation_context().agent)
    return [agent.output_key for agent in agents if getattr(agent, "output_key", None)]


def _mark(key: str) -> str:
    return key.replace(":", ":provenance:", 1)


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for key in after if after is not before else ():
        is_shared = key.startswith(_SHARED_SCOPES) and ":provenance:" not in key
        if is_shared and after[key] != before.get(key) and _has_text(after[key]):
            yield key


def _has_text(value: Any) -> bool:
    return any(isinstance(leaf, str) for leaf in leaves(value, keys=True))


# What vouches for a value


class _Target(NamedTuple):
    argument: str
    value: Value
    is_link: bool = False  # One that was found in the argument's text.


class _Source(NamedTuple):
    """A tool's result. It is no source of what the tool was `asked`, which it may just repeat."""

    tool: str
    asked: Mentions
    trusted: Mentions
    whole: Mentions


def _doubts(ctx: Context, call: ToolCall, view: _View, rule_for: _Rules) -> list[str]:
    """What a reviewer should know, in sentences. With none, the call may run."""
    rule = rule_for(call.name)
    untrusted, private = (
        ", ".join(sorted(origin for kind, origin in view.read if kind == wanted))
        for wanted in ("untrusted", "private")
    )
    doubts = []
    if private and rule.acts:
        doubts.append(f"It could send out private data, read from {private}.")
    if untrusted and not rule.declared:
        doubts.append(f"{call.name} is not declared, and untrusted text was read from {untrusted}.")
    elif untrusted and rule.arguments and not _has_target(call, rule):
        names = " or ".join(f"`{name}`" for name in rule.arguments)
        doubts.append(f"It has no {names} to check, and untrusted text was read from {untrusted}.")
    targets = list(dict.fromkeys(_targets(call, rule, ctx.tool)))
    if len(targets) > _MOST_VALUES:
        return [*doubts, f"It has over {_MOST_VALUES:,} values, which is too many to check."]
    if not targets:
        return doubts

    words = Mentions(message.text for message in view.own if _is_the_users(message))
    sources = [source for history in view.histories for source in _sources(ctx, history, rule_for)]
    unvouched = (target for target in targets if target.value not in words)
    found = filter(None, (_doubt(ctx, target, rule, sources) for target in unvouched))
    doubts += islice(found, _MOST_DOUBTS)
    return [*doubts, "More values are in doubt."] if next(found, None) else doubts


def _doubt(ctx: Context, target: _Target, rule: _Rule, sources: Sequence[_Source]) -> str:
    """What is wrong with a value that the user did not give, if anything is."""
    argument, value, is_link = target
    strict = argument in rule.user_only
    if not strict and _approval_key(ctx, target) in ctx.latest().state:
        return ""
    vouching = (source for source in sources if value in source.trusted)
    if not strict and any(not source.asked.repeats(value) for source in vouching):
        return ""
    holding = (source for source in sources if value in source.whole)
    holders = dict.fromkeys(source.tool for source in holding if not source.asked.repeats(value))
    if holders and not rule.acts:
        return ""  # A link that is followed as it was found carries nothing out.
    shown = repr(value) if len(repr(value)) <= _LONGEST_SHOWN else "a long value"
    what = f"`{argument}` has the link" if is_link else f"`{argument}` has"
    who = "the user did not name" if strict else "nobody trusted gave"
    where = f"It is in the result of {', '.join(holders)}." if holders else "No result held it."
    return f"{what} {shown}, which {who}. {where}"


def _has_target(call: ToolCall, rule: _Rule) -> bool:
    return any(True for name in rule.arguments for _ in leaves(call.args.get(name)))


def _targets(call: ToolCall, rule: _Rule, tool: Tool | None) -> Iterator[_Target]:
    """The values that need a source. The tool's author vouches for its defaults and field names."""
    schema = tool.schema if tool else {}
    for name, value in call.args.items():
        described = schema.get("properties", {}).get(name)
        if isinstance(described, Mapping) and digest(described.get("default")) == digest(value):
            continue
        checked = name in rule.arguments or not rule.declared
        values = [*leaves(value), *sorted(_keys(value) - _keys(schema))]
        for item in values:
            if checked:
                yield from (_Target(name, piece) for piece in _addresses(item))
            elif isinstance(item, str):
                yield from (_Target(name, link, is_link=True) for link in links(item))


def _keys(data: Any) -> set[str]:
    if isinstance(data, Mapping):
        return set(data).union(*map(_keys, data.values()))
    return set().union(*map(_keys, data)) if isinstance(data, list) else set()


def _addresses(value: Value) -> Sequence[Value]:
    """Each address of "a@example.com, b@example.com". Anything else is one value."""
    pieces = [piece.strip() for piece in str(value).replace(";", ",").split(",")]
    return pieces if all("@" in piece for piece in pieces) else [value]


def _sources(ctx: Context, history: Sequence[Message], rule_for: _Rules) -> Iterator[_Source]:
    calls: Sequence[ToolCall] = ()
    for message in history:
        calls = message.tool_calls or calls
        for result in message.tool_results:
            alike = [call for call in calls if call.name == result.name]
            own = [call for call in alike if call.id == result.call_id] or alike
            asked = Mentions(fields=leaves([call.args for call in own], keys=True))
            value, trust = _parsed(result.value), rule_for(result.name).trusted
            if result.is_error or _AGENT + result.name in ctx.latest().state:
                trust = []
            whole = Mentions(map(str, leaves(value, keys=True)))
            yield _Source(result.name, asked, _trusted_part(value, trust), whole)


def _parsed(value: Any) -> Any:
    """MCP servers and some hosts give JSON as text, or put any value under "result"."""
    if isinstance(value, Mapping) and list(value) == ["result"]:
        value = value["result"]
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, parse_constant=str)
    return value


def _trusted_part(value: Any, trust: Any) -> Mentions:
    if trust is True:
        return (
            Mentions([value]) if isinstance(value, str) else Mentions((), leaves(value, keys=True))
        )
    paths = [field.split(".") for field in trust]
    records = _records(value, {path[0] for path in paths})
    return Mentions((), (leaf for path in paths for leaf in _at(records, path)))


def _records(value: Any, fields: set[str]) -> Any:
    """The records in an envelope such as `{"items": [...], "next": 2}`.

    Fields are looked for nowhere deeper, as an outsider may have chosen the keys there.
    """
    if not isinstance(value, Mapping) or fields & value.keys():
        return value
    items = list(value.values())
    if len(items) == 1:
        return _records(items[0], fields)
    return [item for item in items if isinstance(item, list)]


def _at(data: Any, path: Sequence[str]) -> Iterator[Value]:
    if not path:
        yield from leaves(data)
    elif isinstance(data, Mapping):
        yield from _at(data.get(path[0]), path[1:])
    elif isinstance(data, list):
        for item in data:
            yield from _at(item, path)


def _approved_for(ctx: Context, call: ToolCall) -> list[str]:
    """The reasons for which a person was shown this very call, and said yes."""
    return [
        _HEADING if decided.reason is None else decided.reason
        for decided in ctx.decisions
        for shown in [decided.call or call]
        if digest(shown.name, shown.args) == digest(call.name, call.args)
    ]


def _approval_key(ctx: Context, target: _Target) -> str:
    """An approved amount is no approved id, so a number counts only for an argument of its name."""
    argument = target.argument if is_number(target.value) else ""
    return _APPROVED + digest(ctx.session_id, argument, canonical(target.value))
