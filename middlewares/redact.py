"""Replace personal data with a label, for good."""

from collections.abc import Iterable
from functools import cache
from typing import Any, Literal, get_args

from attrs import evolve
from returns.result import Failure, Success

from middlewares._parts.options import (
    check_choice,
    check_counts,
)
from middlewares._parts.pii.finder import KINDS, Detector, Patterns, finder
from middlewares._parts.pii.holdback import HoldBack, label
from middlewares._parts.pii.memo import Memo
from middlewares._parts.pii.rewriting import edit_failure, edit_message, edit_part, replaced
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
    memo = Memo()

    def edit(text: str, field: str) -> str:
        return replaced(text, find(text, field), label)

    def once(message: Message) -> Message:
        if "redacted" not in (work := memo.of(message)):
            work["redacted"] = edit_message(message, cache(edit))
        redacted: Message = work["redacted"]
        return redacted

    def all_of(history: tuple[Message, ...]) -> tuple[Message, ...]:
        done = memo.recall(history) or ()
        memo.keep(history, redacted := (*done, *map(once, history[len(done) :])))
        return redacted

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
                instructions = edit(value.instructions, "")
                return evolve(value, messages=all_of(value.messages), instructions=instructions)
            case Handoff():
                return evolve(value, messages=all_of(value.messages))
        return edit_part(value, cache(edit))

    def filtered(ctx: Context) -> Context:
        stream = HoldBack(find, hold or 0)
        # The last of the text goes out with the result, so a broken stream shows no fragment.
        return ctx.with_send(lambda chunk: ctx.send(evolve(chunk, text=stream.feed(chunk.text))))

    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        if on in ("input", "both") or (on == "auto" and isinstance(payload, Message | AgentCall)):
            payload = cleaned(payload)
        if on == "input":
            return await next(ctx, payload)
        streams = ctx.streaming and isinstance(payload, ModelRequest)
        result = await next(filtered(ctx) if streams else ctx.muted(), payload)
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
