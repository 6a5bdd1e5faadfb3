"""Refuses messages that hold forbidden words or phrases."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from attrs import evolve

from middlewares._parts.options import check_type
from middlewares._parts.screening import REFUSAL, Side, as_policy, check_options, leaves, screening
from middlewares._parts.terms import Terms
from middlewares.pii.reading import attached_text
from pipeline import (
    Add,
    AgentCall,
    Blocked,
    Context,
    Handler,
    Layer,
    Media,
    Message,
    ModelRequest,
    Outcome,
    ToolCall,
    ToolResult,
    incremental,
)

__all__ = ["guardrail"]


def guardrail(
    terms: Iterable[str],
    *,
    allow: Iterable[str] = (),
    keep_accents: bool = False,
    on: Side = "input",
    message: str = REFUSAL,
) -> Layer[Any, Any]:
    """Block a turn that holds one of `terms` as a whole word or phrase, and reply with `message`.

    Case, accents, spacing, escapes, emphasis and invisible characters make no difference. A user's
    forbidden message adds 1 to `user:violation_count`. One in the history is kept from the model.

    Args:
        terms: The forbidden words and phrases.
        allow: Phrases in which a term is harmless, such as "life hack".
        keep_accents: Whether words that differ only in their accents are different words.
        on: "input" is the user's message or, on the `tool` stack, the tool's result. "output" is
            the model's text and tool arguments, and checking it holds a stream back. Or "both".
        message: What a refused user sees.
    """
    check_options(on, message)
    check_type(bool, keep_accents=keep_accents)
    forbidden = Terms(terms, allow, keep_accents=keep_accents)
    if not forbidden:
        raise ValueError("guardrail needs at least one term.")

    async def check(ctx: Context, said: Message) -> Blocked | None:
        if (term := forbidden.find(_texts(said))) is None:
            return None
        if said.role == "user":
            await _count_violation(ctx, said)
        return Blocked(message, reason=f"The {said.role} message holds the term {term!r}.")

    def read(history: _History, said: Message) -> _History:
        length, cuts, cutting_from = history
        if said.role == "user":
            if cutting_from is not None:
                cuts = (cutting_from, length, cuts)
            cutting_from = None if forbidden.find(_texts(said)) is None else length
        return _History(length + 1, cuts, cutting_from)

    scan = incremental(read, _History())
    screen = screening(check, on)
    screen_output = screening(check, "output")

    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        if on != "output" and isinstance(payload, ModelRequest):
            history = scan(payload.messages)
            if history.cutting_from is None:  # The scan has cleared this turn's message.
                if history.cuts:
                    payload = evolve(payload, messages=_without(history.cuts, payload.messages))
                if on == "input":
                    return await next(ctx, payload)
                return await screen_output(ctx, payload, next)
        elif on != "output" and isinstance(payload, Message | AgentCall) and ctx.history:
            length, cuts, cutting_from = scan(ctx.history)
            # An agent's history ends with this turn, which is checked next. A run's does not.
            if cutting_from is not None and isinstance(payload, Message):
                cuts = (cutting_from, length, cuts)
            ctx = ctx.with_history(_without(cuts, ctx.history)) if cuts else ctx
        return await screen(ctx, payload, next)

    return as_policy("guardrail", {"terms": len(forbidden)}, on, layer, {})


# The start and end of the newest span, then the older spans: a list that grows without copying.
_Cuts: TypeAlias = tuple[int, int, "_Cuts"] | None


class _History(NamedTuple):
    """A forbidden message is cut with all that answered it, so calls go with their results."""

    length: int = 0
    cuts: _Cuts = None
    cutting_from: int | None = None  # Set if the latest user message is forbidden.


def _without(cuts: _Cuts, messages: tuple[Message, ...]) -> Iterator[Message]:
    kept, until = [], len(messages)
    while cuts:
        start, end, cuts = cuts
        kept.append(messages[end:until])
        until = start
    return chain(messages[:until], *reversed(kept))


def _texts(message: Message) -> Iterator[str]:
    """Each way in which the message may be read."""
    parts = message.parts
    yield " ".join([part for part in parts if isinstance(part, str)])
    if len(parts) > 1:  # Text parts run together: if they touch or, in a reply, always.
        gap = " " if message.role == "user" else ""
        yield "".join([part if isinstance(part, str) else gap for part in parts])
    for part in parts:
        if isinstance(part, ToolCall | ToolResult):
            data = part.args if isinstance(part, ToolCall) else part.value
            yield from (str(leaf) for leaf in leaves(data) if leaf is not None)
        for media in part.media if isinstance(part, ToolResult) else [part]:
            if isinstance(media, Media):
                yield attached_text(media)[0]


async def _count_violation(ctx: Context, said: Message) -> None:
    # Parallel agents each meet the same message, and only the first counts it.
    seen = f"temp:guardrail:{hash(said.text)}"
    if (await ctx.apply(Add(seen))).state[seen] == 1:
        await ctx.apply(Add("user:violation_count"))
