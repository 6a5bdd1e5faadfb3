"""Puts a chat completion together. A whole one is read as a stream of one chunk."""

from collections import defaultdict
from typing import Any

from attrs import Factory, define

from pipeline.models.chat_format import Json, call_of
from pipeline.values.failures import Blocked, ModelError
from pipeline.values.messages import Message, Part, Thought, ToolCall
from pipeline.values.usage import NO_USAGE, Usage

_REASONING = ("reasoning_content", "reasoning")


@define
class _Call:
    id: str
    name: str = ""
    arguments: list[Any] = Factory(list)
    kept: Json = Factory(dict)


class Answer:
    """The first choice so far. The SDK checks nothing, so a misshapen chunk raises here."""

    def __init__(self, server: str) -> None:
        self.usage, self.finish = NO_USAGE, ""
        self._server, self._closed = server, False
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._kept: Json = {}
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}

    def add(self, chunk: Json) -> str:
        """Take a chunk in, and give its text."""
        choice: Json = next((it for it in chunk.get("choices") or () if not it.get("index")), {})
        delta = choice.get("delta") or choice.get("message") or {}
        self.finish = str(choice.get("finish_reason") or self.finish)
        if counts := chunk.get("usage"):
            self.usage = _usage(counts)
        # Some servers give no finish reason, and show that they are done only by counting up.
        self._closed = bool(counts) and not (delta.get("content") or delta.get("tool_calls"))
        for field in ("content", "refusal", *_REASONING):
            if text := delta.get(field):
                self._texts[field].append(_text(text))
        if extra := delta.get("extra_content"):
            self._kept["extra_content"] = extra
        if details := delta.get("reasoning_details"):
            self._kept.setdefault("reasoning_details", []).extend(details)
        for fragment in delta.get("tool_calls") or ():
            self._add_call(fragment, whole="delta" not in choice)
        return "" if self.finish == "content_filter" else _text(delta.get("content") or "")

    def _add_call(self, fragment: Json, whole: bool) -> None:
        index, id, function = (
            fragment.get("index"),
            fragment.get("id"),
            fragment.get("function") or {},
        )
        call, name = self._by_index.get(index), function.get("name")
        # Some servers give every call the same index, or none.
        if call is None or whole or (name and (id != call.id if id else index is None)):
            call = self._by_index[index] = _Call(str(id or ""))
            self._calls.append(call)
        call.name = str(name or call.name)
        call.arguments += filter(None, [function.get("arguments")])
        if extra := fragment.get("extra_content"):
            call.kept["extra_content"] = extra

    def message(self, streamed: bool) -> Message:
        """All that was said. It raises a block, or a failure if the answer is not whole."""
        if self.finish == "content_filter" or "refusal" in self._texts:
            reason = "refusal" if "refusal" in self._texts else self.finish
            raise Blocked("The model's provider withheld this answer.", reason=reason)
        if self.finish in ("error", "abort") or (streamed and not (self.finish or self._closed)):
            raise ModelError("The model's answer was broken off.", retryable=True)
        parts: list[Part] = []
        if field := next(filter(self._texts.get, _REASONING), None):
            parts.append(Thought("".join(self._texts[field]), self._provider({"field": field})))
        parts += filter(None, ["".join(self._texts["content"])])
        parts += map(self._tool_call, self._calls)
        return Message("model", parts, provider=self._provider(self._kept))

    def _tool_call(self, call: _Call) -> ToolCall:
        if not call.name:
            raise ModelError("The model began a tool call and named no tool.", retryable=True)
        match call.arguments:
            case []:  # Cut off here, a call would run with its defaults.
                arguments: Any = "" if self.finish == "length" else {}
            case [arguments]:
                pass
            case pieces:
                arguments = "".join(pieces)
        return call_of(call.name, arguments, call.id, self._provider(call.kept))

    def _provider(self, kept: Json) -> Json:
        return {self._server: kept} if kept else {}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join([part["text"] for part in content if part["type"] == "text"])


def _usage(counts: Json) -> Usage:
    prompt = int(counts.get("prompt_tokens") or 0)
    # Some servers count thinking in the total alone.
    output = max(
        int(counts.get("completion_tokens") or 0), (counts.get("total_tokens") or 0) - prompt
    )
    cached = (counts.get("prompt_tokens_details") or {}).get("cached_tokens")
    return Usage(prompt, output, int(cached or 0))
