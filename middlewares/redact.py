"""Replace personal data with a label, for good."""

import logging
from collections.abc import Iterable
from typing import Any, Literal, get_args

from attrs import evolve
from returns.result import Failure, Success

from middlewares._parts.options import (
    check_choice,
    check_counts,
)
from middlewares.pii.finder import KINDS, Detector, Patterns, finder
from middlewares.pii.holdback import HoldBack
from middlewares.pii.rewriting import Redactor, edit_failure, edit_message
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
    Reply,
    describe,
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
        hold: The most characters that `patterns` and `detectors` read to settle one match. With
            it they stream, that far behind. Without it they make the layer buffer.
        on: Whether to redact the payload ("input"), the result ("output") or both. By default
            it is the result, and on `run` and `agent` the user's message too.
    """
    find = finder(kinds, patterns, detectors)
    check_choice(get_args(Side), on=on)
    if hold is not None:
        check_counts(hold=hold)
    redactor = Redactor(find)
    edit = redactor.text

    def cleaned(value: Any) -> Any:
        match value:
            case Message():
                return edit_message(value, edit)
            case AgentCall() | ModelResponse():
                message = edit_message(value.message, edit, calls=False)
                return value if message is value.message else evolve(value, message=message)
            case Reply():
                message = edit_message(value.message, edit, calls=False)
                return evolve(value, text=message.text, message=message)
            case ModelRequest():
                messages = redactor.history(value.messages)
                return evolve(value, messages=messages, instructions=edit(value.instructions))
            case Handoff():
                return evolve(value, messages=redactor.history(value.messages))
        return redactor.part(value)

    def filtered(ctx: Context, payload: object) -> Context:
        if not ctx.streaming:
            return ctx.muted()
        if not isinstance(payload, ModelRequest):
            # Only a turn's last message comes back here, so earlier ones could not be stored as
            # they had been streamed.
            logger.warning("'redact' buffers the stream. On the `model` stack it would not.")
            return ctx.muted()
        stream = HoldBack(find, hold or 0)
        # The last of the text goes out with the result, so a broken stream shows no fragment.
        return ctx.with_send(lambda chunk: ctx.send(evolve(chunk, text=stream.feed(chunk.text))))

    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        if on in ("input", "both") or (on == "auto" and isinstance(payload, Message | AgentCall)):
            payload = cleaned(payload)
        if on == "input":
            return await next(ctx, payload)
        result = await next(filtered(ctx, payload), payload)
        if isinstance(result, Failure):
            return Failure(edit_failure(result.failure(), edit))
        redacted = cleaned(value := result.unwrap())
        return result if redacted is value else Success(redacted)

    options = find.options | ({} if on == "auto" else {"on": on})
    roles = ["rewriter"] if on in ("input", "both") else []
    roles += [] if on == "input" else ["reply_buffer"]
    described = describe("redact", options, roles=roles)(layer)
    must_buffer = (find.patterns or find.detectors) and hold is None and on != "input"
    return described if must_buffer else streaming(described)
