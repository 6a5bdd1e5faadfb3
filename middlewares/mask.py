"""Show the model placeholders, and everyone else the real values."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from attrs import evolve

from middlewares.pii.finder import (
    KINDS,
    Detector,
    Finder,
    Hit,
    Patterns,
    Span,
    both_ways,
    finder,
    hits,
)
from middlewares.pii.placeholders import (
    LOG,
    Mentions,
    Restorer,
    Vault,
    prefix_of,
    spellings,
    typed_placeholders,
    value_of,
)
from middlewares.pii.reading import read
from middlewares.pii.rewriting import Editor, label, message_memo, unhurried
from pipeline import (
    Append,
    Context,
    Handler,
    Hooks,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    Thought,
    Tool,
    ToolResult,
    describe,
    streaming,
)

__all__ = ["mask"]

_AS_WRITTEN = "mask"  # In a restored thought's provider data: the thought that was signed.


def mask(
    *,
    kinds: Iterable[str] = KINDS,
    patterns: Patterns | None = None,
    detectors: Iterable[Detector] = (),
    allow: Iterable[str] = (),
) -> Hooks:
    """Hooks under which the model sees `[EMAIL_1]` where tools, history and the user have the
    address. A placeholder keeps its meaning for the whole session. It always streams.

    Args:
        kinds: Which of email, phone, card, iban, ssn, ip and secret to hide.
        patterns: More kinds, each with a regular expression.
        detectors: Functions from a text to its spans, as `find_pii` takes.
        allow: Values that the model may see, or patterns such as "*@example.com".
    """
    find = finder(kinds, patterns, detectors, allow)
    memo = message_memo()
    in_briefing = lru_cache(maxsize=512)(find.spans)  # Sessions share instructions and tools.

    def hides(ctx: Context) -> Callable[[Any], Any]:
        return _session(ctx, (), memo, find).concealed

    @streaming
    @describe("mask", find.options, points=["model"], roles=["mask"], hides=hides)
    async def layer(
        ctx: Context, request: ModelRequest, next: Handler[ModelRequest, ModelResponse]
    ) -> Outcome[ModelResponse]:
        ctx = ctx.latest()
        session = _session(ctx, request.messages, memo, find)
        ctx.hide(session.concealed)

        briefing = _Briefing(request.instructions, request.tools)
        told, brief = session.briefed
        if told != briefing:
            ctx, (brief,) = await session.masked(ctx, [briefing], in_briefing)
            session.briefed = briefing, brief

        seen = session.seen.part_of(request.messages)
        rest = request.messages[len(seen.history) :]
        works: list[Any] = [memo(message).get("masked") for message in rest]
        if new := [at for at, work in enumerate(works) if not work or work.session is not session]:
            ctx, fresh = await session.masked(ctx, [rest[at] for at in new], find.spans)
            for at, work in zip(new, fresh, strict=True):
                works[at] = memo(rest[at])["masked"] = work
        session.seen = _, messages, _, used = seen.extended(request.messages, works)

        instructions, tools = brief.content
        request = evolve(request, messages=messages, instructions=instructions, tools=tools)
        if not (session.vault.values and (used or brief.used)):
            return await next(ctx, request)
        in_json = request.output_schema is not None
        restorer = Restorer(session.vault, [used, brief.used], in_json=in_json)
        inner = ctx.with_send(lambda chunk: ctx.send(evolve(chunk, text=restorer.feed(chunk.text))))
        editor = Editor(restorer.find, value_of)
        return (await next(inner, request)).map(partial(_restored, editor)).alt(editor.failure)

    return Hooks(model=[layer])


class _Briefing(NamedTuple):
    """What a model is told beside the messages."""

    instructions: str
    tools: tuple[Tool, ...]


class _Masked(NamedTuple):
    session: "_Session"
    content: Any
    used: frozenset[str]  # The placeholders in it, and anything that is spelt like one.


class _Seen(NamedTuple):
    """The history of the last call. The next call need not even visit what the two share."""

    history: tuple[Message, ...] = ()
    masked: tuple[Message, ...] = ()
    uses: tuple[frozenset[str], ...] = ()  # Of each message.
    used: frozenset[str] = frozenset()

    def part_of(self, history: tuple[Message, ...]) -> "_Seen":
        """As much of this as the history starts with, which may have lost its oldest messages."""
        start = next((at for at, old in enumerate(self.history) if (old,) == history[:1]), 0)
        kept = self.history[start:]
        if kept != history[: len(kept)]:
            return _Seen()
        if not start:
            return self
        uses = self.uses[start:]
        return _Seen(kept, self.masked[start:], uses, frozenset[str]().union(*uses))

    def extended(self, history: tuple[Message, ...], works: Sequence[_Masked]) -> "_Seen":
        uses = [work.used for work in works]
        masked = (*self.masked, *(work.content for work in works))
        is_new = not all(map(self.used.issuperset, uses))
        used = self.used.union(*uses) if is_new else self.used
        return _Seen(history, masked, (*self.uses, *uses), used)


class _Session:
    """One mask's work for one session. It is kept on the messages, and freed with them."""

    def __init__(self, key: object, find: Finder) -> None:
        self.key, self.vault, self._find = key, Vault(), find
        self.seen = _Seen()
        self.briefed = _Briefing("", ()), _Masked(self, ("", ()), frozenset())

    async def masked(
        self, ctx: Context, items: Sequence[Any], detect: Callable[[str, str], list[Span]]
    ) -> tuple[Context, list[_Masked]]:
        """Mask messages or a briefing, first giving each new value a place in the log."""
        vault, kinds = self.vault, {*self.vault.counts}
        find, values = await unhurried(lambda: self._search(items, cache(detect), kinds), items)
        batch = [[kind, value] for value, kind in values.items() if value not in vault.placeholders]
        if batch:
            ctx = await ctx.apply(Append(LOG, batch))
            vault.catch_up(ctx.state[LOG])
        return ctx, await unhurried(lambda: [self._mask(it, find, kinds) for it in items], items)

    def _search(
        self, items: Sequence[Any], detect: Callable[[str, str], list[Span]], kinds: set[str]
    ) -> tuple[Callable[[str, str], list[Hit]], dict[str, str]]:
        """A search for all that must be masked in these items, and the kind of each value."""
        texts: list[tuple[str, str]] = []

        def note(text: str, field: str) -> list[Hit]:
            texts.append((text, field))
            return []

        for item in items:
            _edit(Editor(note, value_of), item)
        new = Mentions()
        for text, field in texts:
            for hit in hits(text, spans) if (spans := detect(text, field)) else ():
                new.add(hit.value, hit.kind)
        kinds.update(map(prefix_of, {*KINDS, *dict(self._find.patterns), *new.kinds.values()}))

        @cache
        def find(text: str, field: str) -> list[Hit]:
            spans = [*detect(text, field), *typed_placeholders(text, kinds)]
            spans += self._mentioned(text, new)
            return hits(text, spans) if spans else []

        values: dict[str, str] = {}
        for text, field in texts:
            for hit in find(text, field):
                values.setdefault(hit.value, prefix_of(hit.kind))
        return find, values

    def _mentioned(self, text: str, *others: Mentions) -> list[Span]:
        searches = [search for search in (self.vault.mentions, *others) if search.kinds]
        return [span for search in searches for span in both_ways(search, text, read(text))]

    def _mask(self, item: Any, find: Callable[[str, str], list[Hit]], kinds: set[str]) -> _Masked:
        given, typed = set[str](), set[str]()
        look_alikes = spellings(frozenset(kinds))

        def noting(text: str, field: str) -> list[Hit]:
            typed.update(match[0] for match in look_alikes.finditer(text))
            return find(text, field)

        def placeholder(hit: Hit) -> str:
            given.add(self.vault.placeholders[hit.value])
            return self.vault.placeholders[hit.value]

        masked = _edit(Editor(noting, placeholder, self._has_value), item)
        if isinstance(item, Message) and any(isinstance(part, Thought) for part in item.parts):
            masked = self._with_signed_thoughts(item, masked, given)
        # What was typed just like a placeholder has been masked, as a value of its own.
        return _Masked(self, masked, frozenset(given | typed.difference(self.vault.placeholders)))

    def _with_signed_thoughts(self, stored: Message, masked: Message, used: set[str]) -> Message:
        """Providers want a thought back just as they signed it, so that is what they get."""
        if not used:
            return masked
        respell = Editor(Restorer(self.vault, [used], in_json=False).find, lambda hit: hit.kind)
        originals = [
            Thought(**part.provider[_AS_WRITTEN])
            for part in stored.parts
            if isinstance(part, Thought) and _AS_WRITTEN in part.provider
        ]
        signed = {respell.text(thought.text): thought for thought in originals}
        parts = [signed.get(p.text, p) if isinstance(p, Thought) else p for p in masked.parts]
        return evolve(masked, parts=parts)

    def _has_value(self, text: str) -> bool:
        return bool(self._find.spans(text) or self._mentioned(text))

    def concealed(self, content: Message | ToolResult) -> Message | ToolResult:
        """For logs and verdicts: the content without anything that the model may not see."""
        editor = Editor(
            lambda text, field: hits(text, self._find.spans(text, field) + self._mentioned(text)),
            lambda hit: self.vault.placeholders.get(hit.value) or label(hit),
        )
        return editor.message(content) if isinstance(content, Message) else editor.part(content)


def _session(
    ctx: Context,
    messages: Sequence[Message],
    memo: Callable[[Message], dict[str, Any]],
    find: Finder,
) -> _Session:
    """The work that earlier calls left on these messages, if it is this session's."""
    key, log = (ctx.app, ctx.user_id, ctx.session_id, ctx.rehearsal), ctx.state.get(LOG, ())
    works = (memo(message).get("masked") for message in reversed(messages))
    session: _Session | None = next((work.session for work in works if work), None)
    if session is None or session.key != key or not session.vault.leads_to(log):
        session = _Session(key, find)
    session.vault.catch_up(log)
    return session


def _edit(editor: Editor, item: Message | _Briefing) -> Any:
    if isinstance(item, Message):
        return editor.message(item)
    return _Briefing(editor.text(item.instructions), tuple(map(editor.tool, item.tools)))


def _restored(editor: Editor, response: ModelResponse) -> ModelResponse:
    message = editor.message(response.message, streamed=True)
    if message is response.message:
        return response
    written = (part for part in response.message.parts if isinstance(part, Thought))
    parts = list(message.parts)
    for index, part in enumerate(parts):
        if isinstance(part, Thought) and (thought := next(written)).provider and not part.provider:
            original = {"text": thought.text, "provider": thought.provider}
            parts[index] = Thought(part.text, {_AS_WRITTEN: original})
    return evolve(response, message=evolve(message, parts=parts))
