"""Show the model placeholders, and everyone else the real values."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from attrs import evolve

from middlewares.pii.finder import KINDS, Detector, Finder, Patterns, Span, finder, merged
from middlewares.pii.placeholders import (
    mentions,
    numbered,
    prefix_of,
    restored,
    restorer,
    typed_placeholders,
)
from middlewares.pii.rewriting import Memo, edit_failure, edit_message, replaced
from pipeline import (
    Append,
    Context,
    Handler,
    Hooks,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    describe,
    streaming,
)

__all__ = ["mask"]

_LOG = "private:mask"


class _Masked(NamedTuple):
    messages: tuple[Message, ...]
    placeholders: Mapping[str, str]  # by value, for the values in these messages


def mask(
    *,
    kinds: Iterable[str] = KINDS,
    patterns: Patterns | None = None,
    detectors: Iterable[Detector] = (),
) -> Hooks:
    """Hooks under which the model sees `[EMAIL_1]` where tools, history and the user have the
    address. A placeholder keeps its meaning for the whole session. It always streams.

    Args:
        kinds: Which of email, phone, card, iban, ssn, ip and secret to hide.
        patterns: More kinds, each with a regular expression.
        detectors: Functions from a text to its spans, as `find_pii` takes.
    """
    find = finder(kinds, patterns, detectors)
    memo = Memo()
    as_message = lru_cache(maxsize=16)(Message.user)  # So that instructions too are masked once.

    @streaming
    @describe("mask", find.options, points=["model"], roles=["mask"])
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        known = numbered(ctx.state.get(_LOG, ())).items()

        def holds(work: _Masked | None) -> bool:
            # Sessions can share a seeded message, and each numbers its values in its own way.
            return work is not None and work.placeholders.items() <= known

        done = earlier if holds(earlier := memo.recall(request.messages)) else _Masked((), {})
        messages = (as_message(request.instructions), *request.messages[len(done.messages) :])
        places = [memo.of(message) for message in messages]
        masked: list[Any] = [place.get("masked") for place in places]
        if new := [at for at, work in enumerate(masked) if not holds(work)]:
            ctx, fresh = await _masked(ctx, [messages[at] for at in new], find)
            for at, work in zip(new, fresh, strict=True):
                masked[at] = places[at]["masked"] = work

        instructions, history = masked[0], _joined([done, *masked[1:]])
        memo.keep(request.messages, history)
        # Only what this request holds can come back, so guessing a placeholder gains nothing.
        used = {**instructions.placeholders, **history.placeholders}
        values = dict(zip(used.values(), used, strict=True))
        request = evolve(
            request, instructions=instructions.messages[0].text, messages=history.messages
        )
        return await (_unmasking(ctx, request, next, values) if values else next(ctx, request))

    return Hooks(model=[layer])


def _joined(pieces: Sequence[_Masked]) -> _Masked:
    messages: list[Message] = []
    placeholders: dict[str, str] = {}
    for piece in pieces:
        messages += piece.messages
        placeholders |= piece.placeholders
    return _Masked(tuple(messages), placeholders)


async def _masked(
    ctx: Context, messages: Sequence[Message], find: Finder
) -> tuple[Context, list[_Masked]]:
    """Mask these messages, first giving each new value a place in the session's log."""
    log = ctx.state.get(_LOG, ())
    placeholders, detected = numbered(log), cache(find.__call__)
    texts = _texts(messages)
    kinds = {
        text[span.start : span.end]: span.kind
        for text, field in texts
        for span in detected(text, field)
    }
    names = {prefix_of(kind) for kind in (*KINDS, *dict(find.patterns), *kinds.values())}
    names.update(kind for batch in log for kind, _ in batch)
    mentioned = mentions([*placeholders, *kinds])

    @cache
    def spans(text: str, field: str) -> list[Span]:
        return merged([*detected(text, field), *typed_placeholders(text, names), *mentioned(text)])

    unseen = {
        value: prefix_of(kinds.get(value, span.kind))
        for text, field in texts
        for span in spans(text, field)
        if (value := text[span.start : span.end]) not in placeholders
    }
    if unseen:
        ctx = await ctx.apply(Append(_LOG, [[name, value] for value, name in unseen.items()]))
        placeholders = numbered(ctx.state[_LOG])

    def masked(message: Message) -> _Masked:
        used: dict[str, str] = {}

        def placeholder(_: str, value: str) -> str:
            if value not in placeholders:
                return ""  # Half a value, in one text part of several. They are masked as one.
            return used.setdefault(value, placeholders[value])

        def edit(text: str, field: str) -> str:
            return replaced(text, spans(text, field), placeholder)

        return _Masked((edit_message(message, edit),), used)

    return ctx, [masked(message) for message in messages]


def _texts(messages: Iterable[Message]) -> list[tuple[str, str]]:
    """Each text that an edit of these messages would be given, with its field."""
    texts: list[tuple[str, str]] = []

    def note(text: str, field: str) -> str:
        texts.append((text, field))
        return text

    for message in messages:
        edit_message(message, note)
    return texts


async def _unmasking(
    ctx: Context,
    request: ModelRequest,
    next: Handler[ModelRequest, ModelResponse],
    values: Mapping[str, str],
) -> Outcome[ModelResponse]:
    """Call the model, and put the values back into all that it says."""
    in_text = values
    if request.output_schema is not None:  # The text is JSON, and a value must not break it.
        in_text = {name: json.dumps(it, ensure_ascii=False)[1:-1] for name, it in values.items()}

    def edit(text: str, field: str) -> str:
        if not field:
            return restored(text, in_text)
        return values.get(f"[{text}]") or restored(text, values)  # Models drop the brackets here.

    def unmasked(response: ModelResponse) -> ModelResponse:
        return evolve(response, message=edit_message(response.message, edit))

    feed = restorer(in_text)
    inner = ctx.with_send(lambda chunk: ctx.send(evolve(chunk, text=feed(chunk.text))))
    result = await next(inner, request)
    return result.map(unmasked).alt(lambda failure: edit_failure(failure, edit))
