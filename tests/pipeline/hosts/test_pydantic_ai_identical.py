"""Under pass-through layers, a run sends, returns and raises what it does without them."""

import json
import re
from collections.abc import Iterable
from datetime import date
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, SecretStr

pytest.importorskip("pydantic_ai")

import httpx2
from openai import AsyncOpenAI
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    FunctionToolset,
    ImageUrl,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    RunContext,
    Tool,
    ToolReturn,
    UsageLimits,
)
from pydantic_ai.capabilities import Hooks as OwnHooks
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import SkipToolExecution, ToolFailed
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from pipeline import Hooks, streaming
from pipeline.hosts.pydantic_ai import wrap

PNG = BinaryContent(b"\x89PNG\xff", media_type="image/png")
# Clocks and made-up ids.
VARYING = re.compile(r'"(\w*timestamp|duration|run_id|conversation_id|record_id)":"[^"]*"')


class Server:
    """OpenAI's chat API. An answer is text, a status, a message's fields, or (tool, arguments)s."""

    def __init__(self, *answers):
        self.answers, self.requests = list(answers), []

    def model(self, name="gpt-4o", **options):
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(self.answer))
        url = "http://127.0.0.1:9/v1"
        client = AsyncOpenAI(base_url=url, api_key="dummy", http_client=http, max_retries=0)
        return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client), **options)

    def answer(self, request):
        self.requests.append(asked := json.loads(request.content))
        answer, number = self.answers.pop(0), len(self.requests)
        if isinstance(answer, int):
            return httpx2.Response(answer, json={"error": {"message": "No."}})
        said = dict(answer) if isinstance(answer, dict) else {"content": answer}
        if isinstance(answer, list):
            functions = [{"name": name, "arguments": json.dumps(args)} for name, args in answer]
            calls = [
                {"index": at, "id": f"c{number}{at}", "type": "function", "function": function}
                for at, function in enumerate(functions)
            ]
            said = {"tool_calls": calls}
        ending = {"index": 0, "finish_reason": said.pop("finish", "stop")}
        ending["logprobs"] = said.pop("logprobs", None)
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
        head = {"id": f"r{number}", "created": 1, "model": asked["model"]}
        if not asked.get("stream"):
            choice = {**ending, "message": {"role": "assistant", **said}}
            body = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
            return httpx2.Response(200, json=body)
        words = re.findall(r"\S+\s*", said.pop("content", ""))
        deltas = [said, *({"content": word} for word in words)]
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks.append({"choices": [{**ending, "delta": {}}], "usage": usage})
        head["object"] = "chat.completion.chunk"
        lines = "".join(f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
        return httpx2.Response(200, text=lines, headers={"content-type": "text/event-stream"})


class Stay(BaseModel):
    start: date
    nights: int = 1


class Other(BaseModel):
    why: str


def book(stay: Stay) -> Stay:
    return stay


def typed(day: date, key: SecretStr, sizes: Iterable[int], ratio: float = 0.5) -> str:
    return repr([day, key.get_secret_value(), list(sizes), ratio])


def picky(ctx: RunContext) -> str:
    if not ctx.retry:
        raise ModelRetry("Once more.")
    return "fine"


def failing() -> str:
    raise ToolFailed("It is closed.")


def broken() -> str:
    raise KeyError("broken")


def rich() -> ToolReturn:
    return ToolReturn({"on": date(2030, 1, 2)}, content=["Look:", PNG], metadata={"app": 1})


def drawing() -> list:
    return ["A chart.", PNG]


def nothing() -> None:
    return None


def confirm(stay: Stay) -> Other:
    if stay.nights > 5:
        raise ModelRetry("Too long.")
    return Other(why=str(stay.start))


def skipping(ctx, *, call, tool_def, args):
    raise SkipToolExecution("skipped")


def recovering(ctx, *, call, tool_def, args, error):
    return "recovered"


def echo(**args):
    return args


STAY = {"start": "2030-01-02"}
ASKING = [str, DeferredToolRequests]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "default": 3}}}
TYPED = {"day": "2030-01-02", "key": "k", "sizes": [1, "2"]}


def case(*answers, prompt="hi", run=None, **agent):
    return SimpleNamespace(answers=answers, prompt=prompt, run=run or {}, agent=agent)


def calling(tool, args=None, **agent):
    return case([(tool.__name__, args or {})], "All done.", tools=[tool], **agent)


CASES = {
    "text": case("Hello there."),
    "prompts": case("Hi.", instructions="Help.", system_prompt=["One.", "Two."]),
    "media": case("A cat.", prompt=["What?", PNG, ImageUrl("http://127.0.0.1:9/a.png")]),
    "settings": case("Hi.", model_settings={"temperature": 0.5, "extra_headers": {"a": "b"}}),
    "thinking": case({"reasoning_content": "Hm.", "content": "So it is."}),
    "model argument": calling(book, STAY),
    "typed arguments": calling(typed, TYPED),
    "invalid arguments": calling(book, {"start": "soon"}),
    "unknown tool": case([("nope", {})], "Sorry.", tools=[book]),
    "schema tool": case(
        [("echo", {"m": 1})], "Ok.", tools=[Tool.from_schema(echo, "echo", "", SCHEMA)]
    ),
    "toolset": case([("x_book", STAY)], "Ok.", toolsets=[FunctionToolset([book]).prefixed("x")]),
    "parallel": case([("book", STAY), ("nothing", {})], "Ok.", tools=[book, nothing]),
    "retry": case([("picky", {})], [("picky", {})], "Ok.", tools=[picky]),
    "out of retries": case([("picky", {})], tools=[picky], retries=0),
    "failed": calling(failing),
    "raised": calling(broken),
    "tool return": calling(rich),
    "files": calling(drawing),
    "skipped": calling(nothing, capabilities=[OwnHooks(before_tool_execute=skipping)]),
    "recovered": calling(broken, capabilities=[OwnHooks(tool_execute_error=recovering)]),
    "tool search": case(
        [("search_tools", {"queries": ["book"]})],
        [("book", STAY)],
        "Ok.",
        tools=[Tool(book, defer_loading=True)],
    ),
    "own approval": case(
        [("book", STAY)], "Ok.", tools=[Tool(book, requires_approval=True)], output_type=ASKING
    ),
    "output tool": case([("final_result", STAY)], output_type=Stay),
    "output tools": case([("final_result_Other", {"why": "no"})], output_type=[Stay, Other]),
    "output retried": case(
        "Soon.", [("final_result", {})], [("final_result", STAY)], output_type=Stay, retries=3
    ),
    "output function": case(
        [("final_result", {**STAY, "nights": 9})], [("final_result", STAY)], output_type=confirm
    ),
    "native output": case("{}", json.dumps(STAY), output_type=NativeOutput(Stay)),
    "prompted output": case(json.dumps(STAY), output_type=PromptedOutput(Stay)),
    "empty": case("", "Now."),
    "filtered": case({"content": "", "finish": "content_filter"}),
    "cut off": case({"content": "And th", "finish": "length"}),
    "provider's fault": case(503),
    "fallback model": case(503, "Ok.", model=lambda at: FallbackModel(at.model(), at.model("b"))),
    "model fallback": case(503, "Ok.", capabilities=lambda at: [ModelFallback(at.model("b"))]),
    "limit": case(
        [("nothing", {})], tools=[nothing], run={"usage_limits": UsageLimits(request_limit=1)}
    ),
}


async def whole(agent, prompt, **options):
    result = await agent.run(prompt, **options)
    return result.output, result


async def streamed(agent, prompt, **options):
    async with agent.run_stream(prompt, **options) as result:
        return await result.get_output(), result


async def by_events(agent, prompt, **options):
    async with agent.run_stream_events(prompt, **options) as events:
        result = [event async for event in events][-1].result
    return result.output, result


async def observed(case, drive, wrapping):
    """Two turns, the second of which resumes the first if that paused."""
    server = Server(*case.answers, *case.answers)
    options = {"model": Server.model, **case.agent}
    made = {
        key: value(server)
        for key in ("model", "capabilities")
        if callable(value := options.get(key))
    }
    agent = wrapping(Agent(name="a", **options | made))
    try:
        first, result = await drive(agent, case.prompt, **case.run)
        prompt, more = "again", {"message_history": result.all_messages()}
        if isinstance(first, DeferredToolRequests):
            prompt, more["deferred_tool_results"] = None, first.build_results(approve_all=True)
        second, result = await drive(agent, prompt, **more)
    except Exception as error:
        return server.requests, repr(error)
    history = VARYING.sub("", result.all_messages_json().decode())
    return server.requests, first, second, history, result.usage


@streaming
async def passing(ctx, payload, next):
    return await next(ctx, payload)


@pytest.mark.parametrize("drive", [whole, streamed, by_events])
@pytest.mark.parametrize("name", CASES)
async def test_nothing_changes(name, drive):
    hooks = Hooks(model=[passing], tool=[passing])
    plain = await observed(CASES[name], drive, lambda agent: agent)
    assert plain[0], plain
    assert await observed(CASES[name], drive, lambda agent: wrap(agent, hooks)) == plain
