"""Payloads and results as labelled lines of text, and what differs between two of them.

Only what is listed here is ever shown, so provider data, media and `deps` stay out.
"""

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import NamedTuple

from attrs import evolve

from pipeline.values.failures import HookError
from pipeline.values.messages import Media, Message, Part, Thought, ToolCall, ToolResult
from pipeline.values.payloads import AgentCall, Handoff, ModelRequest, ModelResponse, Reply

PLACEHOLDER = re.compile(r"[\[<{⟦]+[A-Z][A-Z_]*_[0-9A-Fa-f]+[\]>}⟧]+")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u9fff"  # Thai, Japanese and Chinese: a token a character.
_WORD = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f])+"
_TOKEN = re.compile(rf"{PLACEHOLDER.pattern}|{_WORD}(?:[-.@+]{_WORD})*|\s+|.")
_MAX_ALIGNED = 1500  # Items. Aligning is quadratic at worst, so more than this differ as a block.
_LOOK_AHEAD = 8


class Row(NamedTuple):
    """One piece of a value. A row that is no `content` holds only names and numbers."""

    label: str
    text: str
    content: bool = True


def rows_of(value: object) -> list[Row]:
    """What there is to see of a payload, a result or a failure."""
    match value:
        case Message(role, parts):
            return [_row(role, part) for part in parts]
        case ToolCall() | ToolResult():
            return [_row("tool", value)]
        case HookError():
            reason = getattr(value, "reason", "")
            return [
                Row(type(value).__name__, str(value.message)),
                *([Row("reason", reason)] if reason else []),
            ]
        case AgentCall(_, message):
            return rows_of(message)
        case Reply(message=message):
            return rows_of(message) + _facts(handoff=value.handoff or "")
        case ModelResponse(message):
            finish = "" if value.finish_reason == "stop" else value.finish_reason
            return rows_of(message) + _facts(finish_reason=finish)
        case Handoff(_, target, messages):
            return _facts(target=target) + [row for it in messages for row in rows_of(it)]
        case ModelRequest(messages, instructions):
            # Any setting but a number could be a header that holds a key.
            settings = (
                f"{key}={it if isinstance(it, int | float) else '…'}"
                for key, it in value.settings.items()
            )
            return [
                *_facts(
                    model_name=value.model,
                    tools=", ".join(tool.name for tool in value.tools),
                    settings=", ".join(settings),
                ),
                *([Row("instructions", str(instructions))] if instructions else []),
                *(row for it in messages for row in rows_of(it)),
            ]
    return _facts(value=type(value).__name__)


def newest(value: object) -> list[Row]:
    """A value's rows, with only the last message of a conversation."""
    if isinstance(value, ModelRequest | Handoff):
        return rows_of(evolve(value, messages=value.messages[-1:]))
    return rows_of(value)


def _facts(**facts: str) -> list[Row]:
    return [Row(key.replace("_", " "), str(it), False) for key, it in facts.items() if it]


def _row(role: str, part: Part) -> Row:
    match part:
        case str():
            return Row(role, str(part))
        case Thought(text):
            return Row("thought", text)
        case ToolCall(name, args):
            listed = ", ".join(f"{key}={literal(it)}" for key, it in args.items())
            return Row("call", f"{name}({listed})")
        case ToolResult(value):
            text = value if isinstance(value, str) else literal(value)
            return Row("error" if part.is_error else "result", text)
        case Media(mime_type, data):
            return Row("media", f"{mime_type}, {len(data):,} bytes" if data else mime_type, False)
    return Row("opaque", "provider data", False)


def literal(value: object) -> str:
    """JSON data, with nothing escaped: a string reads the same here as it does alone."""
    match value:
        case str():
            return f'"{value}"'
        case dict():
            return "{" + ", ".join(f"{key}: {literal(it)}" for key, it in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(literal, value)) + "]"
    return json.dumps(value)


class Piece(NamedTuple):
    """A stretch of text before and after an edit. The two are equal where it was left alone."""

    before: str
    after: str


def tokens(text: str) -> list[str]:
    """Words, addresses and placeholders whole, and all that is between them."""
    return _TOKEN.findall(text)


def pieces(before: str, after: str) -> list[Piece]:
    """Both texts, cut into stretches that alternate between kept and replaced."""
    if not before or not after:
        return [Piece(before, after)]
    old, new = tokens(before), tokens(after)
    blocks: list[tuple[slice, slice]] = []
    for gone, come in _differences(old, new):
        if blocks and "".join(old[blocks[-1][0].stop : gone.start]).isspace():
            first_gone, first_come = blocks.pop()  # A shared space does not make two edits.
            gone, come = slice(first_gone.start, gone.stop), slice(first_come.start, come.stop)
        blocks.append((gone, come))
    found, at = [], 0
    for gone, come in blocks:
        kept, at = "".join(old[at : gone.start]), gone.stop
        found += [Piece(kept, kept), Piece("".join(old[gone]), "".join(new[come]))]
    kept = "".join(old[at:])
    return [piece for piece in (*found, Piece(kept, kept)) if any(piece)]


def changed_rows(old: list[Row], new: list[Row]) -> Iterator[tuple[Row | None, Row | None]]:
    """Each row that was edited, dropped or added, with what it became."""
    in_place = [row.label for row in old] == [row.label for row in new]
    for gone, come in [(slice(None), slice(None))] if in_place else _differences(old, new):
        before, after = old[gone], new[come]
        if [row.label for row in before] == [row.label for row in after]:
            yield from (pair for pair in zip(before, after, strict=True) if pair[0] != pair[1])
        else:
            yield from reversed(list(_paired_from_the_end(before, after)))


def _paired_from_the_end(old: list[Row], new: list[Row]) -> Iterator[tuple[Row | None, Row | None]]:
    for row in reversed(old):
        nearest = enumerate(reversed(new[-_LOOK_AHEAD:]))
        skipped = next((index for index, other in nearest if _alike(row, other)), None)
        if skipped is None:
            yield row, None
            continue
        yield from ((None, new.pop()) for _ in range(skipped))
        if (other := new.pop()) != row:
            yield row, other
    yield from ((None, row) for row in reversed(new))


def _alike(one: Row, other: Row) -> bool:
    if one.label != other.label:
        return False
    words, others = set(one.text.split()), set(other.text.split())
    return not one.content or 2 * len(words & others) >= min(len(words), len(others))


def _differences(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[tuple[slice, slice]]:
    start = shared_start(old, new)
    end = shared_start(old[start:][::-1], new[start:][::-1])
    gone, come = slice(start, len(old) - end), slice(start, len(new) - end)
    if max(len(old), len(new)) - start - end > _MAX_ALIGNED:
        return [(gone, come)]
    return [
        (slice(start + a, start + b), slice(start + c, start + d))
        for tag, a, b, c, d in SequenceMatcher(None, old[gone], new[come]).get_opcodes()
        if tag != "equal"
    ]


def shared_start(old: Sequence[Hashable], new: Sequence[Hashable]) -> int:
    """How many items the two have in common before they first differ."""
    return next((i for i, (a, b) in enumerate(zip_longest(old, new)) if a != b), len(old))
