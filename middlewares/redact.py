"""Replace personal data with a label, for good."""

import logging
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any, Literal, get_args

from attrs import evolve
from returns.result import Failure, Success

from middlewares._parts.options import check_choice, check_counts
from middlewares.pii.finder import KINDS, Detector, Patterns, StreamSearch, finder, replaced
from middlewares.pii.rewriting import Editor, Redactor, label, unhurried
from pipeline import (
    AgentCall,
    Context,
    Handler,
    Handoff,
    Layer,
    Message,
    ModelRequest,
    ModelResponse,
    Outcome,
    Paused,
    Reply,
    TextChunk,
    describe,
    freeze,
    streaming,
)

__all__ = ["redact"]

logger = logging.getLogger(__name__)

Side = Literal["auto", "input", "output", "both"]


def redact(
    *,
    kinds: Iterable[str] = KINDS,
    patterns: Patterns | None = None,
    detectors: Iterable[Detector] = (),
    allow: Iterable[str] = (),
    hold: int | None = None,
    on: Side = "auto",
) -> Layer[Any, Any]:
    """A layer that turns `bob@example.com` into `[EMAIL REDACTED]`. It fits every stack.

    On `model` it streams, holding back only the tail that could still become a match, and leaves
    the response's tool calls alone. On `run` and `agent` it buffers, unless `on="input"`.

    Args:
        kinds: Which of email, phone, card, iban, ssn, ip and secret to replace.
        patterns: More kinds, each with a regular expression.
        detectors: Functions from a text to its spans, as `find_pii` takes.
        allow: Values to leave alone, or patterns such as "*@example.com".
        hold: The most characters that `patterns` and `detectors` read to settle one match. With
            it they stream, that far behind. Without it they make the layer buffer.
        on: Whether to redact the payload ("input"), the result ("output") or both. By default
            it is the result, and on `run` and `agent` the user's message and the history too.
    """
    find = finder(kinds, patterns, detectors, allow)
    check_choice(get_args(Side), on=on)
    if hold is not None:
        check_counts(hold=hold)
    redactor = Redactor(find)
    editor = redactor.editor
    told = lru_cache(maxsize=512)(find)  # Calls share instructions and tools.

    async def cleaned(value: Any, *, streamed: bool = False) -> Any:
        match value:
            case Message():
                return await unhurried(lambda: editor.message(value), [value])
            case AgentCall() | ModelResponse() | Reply():
                edit = partial(editor.message, value.message, calls=False, streamed=streamed)
                message = await unhurried(edit, [value.message])
                if isinstance(value, Reply):
                    return _reply(value, message, editor)
                return value if message is value.message else evolve(value, message=message)
            case ModelRequest():
                briefing = Editor(told, label)
                return evolve(
                    value,
                    messages=await redactor.history(value.messages),
                    instructions=briefing.text(value.instructions),
                    tools=map(briefing.tool, value.tools),
                )
            case Handoff():
                return evolve(value, messages=await redactor.history(value.messages))
        return await unhurried(lambda: redactor.part(value), [value])

    def filtered(ctx: Context, payload: object) -> Context:
        if ctx.streaming and isinstance(payload, ModelRequest):
            stream = StreamSearch(find, hold or 0)

            # The last of the text goes out with the result, so a broken stream shows no fragment.
            async def send(chunk: TextChunk) -> None:
                await ctx.send(evolve(chunk, text=replaced(*stream.feed(chunk.text), label)))

            return ctx.with_redaction(redactor.kept, send)
        if ctx.streaming:
            logger.warning("'redact' buffers the stream. On the `model` stack it would not.")
        return ctx.with_redaction(redactor.kept)

    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        ctx.hide(redactor.kept)
        is_turn = isinstance(payload, Message | AgentCall)
        if on in ("input", "both") or (on == "auto" and is_turn):
            payload = await cleaned(payload)
            if is_turn and (history := await redactor.history(ctx.history)) != ctx.history:
                ctx = ctx.with_history(history)
        if on == "input":
            return await next(ctx, payload)
        result = await next(filtered(ctx, payload), payload)
        if isinstance(result, Failure):
            failure = result.failure()
            # A person who is shown a call sees its arguments, and answers that very question.
            shows_a_call = isinstance(failure, Paused) and failure.call is not None
            return result if shows_a_call else Failure(editor.failure(failure))
        value = result.unwrap()
        redacted = await cleaned(value, streamed=ctx.streaming and not is_turn)
        return result if redacted is value else Success(redacted)

    options = find.options | ({} if on == "auto" else {"on": on})
    roles = ["rewriter"] if on in ("input", "both") else []
    roles += [] if on == "input" else ["redactor"]
    described = describe("redact", options, roles=roles, hides=lambda ctx: redactor.kept)(layer)
    must_buffer = (find.patterns or find.detectors) and hold is None and on != "input"
    return described if must_buffer else streaming(described)


def _reply(reply: Reply, message: Message, editor: Editor) -> Reply:
    earlier = [evolve(chunk, text=editor.text(chunk.text)) for chunk in reply.earlier]
    return evolve(reply, message=message, output=_output(reply.output, editor)).with_earlier(
        earlier
    )


def _output(output: Any, editor: Editor) -> Any:
    """An output that a layer has set, redacted, and of its own type if that takes labels."""
    if output is None:
        return None
    from pydantic import PydanticUserError, TypeAdapter, ValidationError

    try:
        data = freeze(output)
    except TypeError:
        return None if editor.find(repr(output), "") else output
    if (redacted := editor.data(data)) == data:
        return output
    try:
        return TypeAdapter(type(output)).validate_python(redacted)
    except (PydanticUserError, ValidationError):
        return redacted
