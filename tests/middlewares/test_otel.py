import asyncio
import json
import sys

import pytest

from middlewares import cache, fallback, guardrail, otel, retry
from pipeline import (
    Agent,
    Blocked,
    Hooks,
    Media,
    Message,
    ModelError,
    ModelRequest,
    Stack,
    Thought,
    ToolCall,
    Usage,
)
from pipeline.testing import Scripted, context, probe
from tests.helpers import REQUEST, OneUser, drain, runner_for

pytest.importorskip("opentelemetry.sdk")

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from opentelemetry.trace import SpanKind, StatusCode


class Collector:
    """The real SDK, exporting to memory."""

    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self._traces, self._meters = TracerProvider(), MeterProvider([self._reader])
        self._traces.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = self._traces.get_tracer("test")

    def layer(self, **options):
        return otel(tracer_provider=self._traces, meter_provider=self._meters, **options)

    def hooks(self, **options):
        layers = [self.layer(**options)]
        return Hooks(run=layers, agent=layers, model=layers, tool=layers, handoff=layers)

    def spans(self):
        return self._exporter.get_finished_spans()

    def paths(self):
        by_id = {span.context.span_id: span for span in self.spans()}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, by_id.values()))

    def points(self, name):
        [scope] = self._reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [
            it for metric in scope.metrics if metric.name == name for it in metric.data.data_points
        ]


@pytest.fixture
def sdk():
    return Collector()


async def echo(text: str):
    return text


@pytest.mark.parametrize("streamed", [False, True])
async def test_spans_nest_through_parallel_tools_threads_and_other_agents(sdk, streamed, caplog):
    def query():
        sdk.tracer.start_span("SELECT").end()

    helper, closer = (
        Agent(it, model=Scripted(["o", "k"], name="m")) for it in ("helper", "closer")
    )
    calls = [ToolCall("query"), ToolCall("helper", {"request": "go"})]
    model = Scripted(calls, ToolCall("transfer_to_closer"), name="m")
    agent = Agent("a", model=model, tools=[query, helper], handoffs=[closer])
    runner = OneUser(agent, hooks=sdk.hooks())
    with sdk.tracer.start_as_current_span("GET"):
        if streamed:
            assert (await drain(runner.stream("hi")))[0] == ["o", "k"]
        else:
            await runner.run("hi")
    assert [it.removeprefix("GET > invoke_workflow a > ") for it in sdk.paths()] == [
        "GET",
        "GET > invoke_workflow a",
        "invoke_agent a",
        "invoke_agent a > chat m",
        "invoke_agent a > chat m",
        "invoke_agent a > execute_tool helper",
        "invoke_agent a > execute_tool helper > invoke_agent helper",
        "invoke_agent a > execute_tool helper > invoke_agent helper > chat m",
        "invoke_agent a > execute_tool query",
        "invoke_agent a > execute_tool query > SELECT",
        "invoke_agent a > handoff closer",
        "invoke_agent closer",
        "invoke_agent closer > chat m",
    ]
    assert caplog.records == []


@pytest.mark.parametrize("contents", [False, True])
async def test_attributes_follow_the_conventions_and_contents_are_opt_in(sdk, contents):
    model = Scripted(ToolCall("echo", {"text": "argument"}), "answer", usage=Usage(7, 2, 3))
    settings = {"temperature": 0.5, "max_output_tokens": 9}
    agent = Agent("a", model=model, instructions="briefing", tools=[echo], settings=settings)
    hooks = sdk.hooks(contents=contents, provider_name="acme")
    await OneUser(agent, hooks=hooks).run("question", session_id="s1")
    chat = sdk.spans()[0]
    assert chat.kind is SpanKind.CLIENT
    assert (
        dict(chat.attributes).items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "acme",
            "gen_ai.request.model": "scripted",
            "gen_ai.request.temperature": 0.5,
            "gen_ai.request.max_tokens": 9,
            "gen_ai.conversation.id": "s1",
            "gen_ai.response.finish_reasons": ("stop",),
            "gen_ai.usage.input_tokens": 7,
            "gen_ai.usage.output_tokens": 2,
            "gen_ai.usage.cache_read.input_tokens": 3,
        }.items()
    )
    used = {key for span in sdk.spans() for key in span.attributes if key.startswith("gen_ai.")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    exported = "".join(span.to_json() for span in sdk.spans())
    words = ["question", "briefing", "argument", "answer"]
    assert [word in exported for word in words] == [contents] * 4


def served_by(provider, name, answer, usage=Usage(7, 2, 3, 1)):  # noqa: B008
    model = Scripted(answer, name=name, usage=usage)
    model.provider = provider
    return model


async def test_after_a_fallback_it_names_the_model_that_answered(sdk):
    down, spare = served_by("one", "down", ModelError(), Usage()), served_by("two", "spare", "ok")
    await runner_for(down, model=[sdk.layer(), fallback(spare)]).run("hi")
    expected = {"gen_ai.provider.name": "two", "gen_ai.response.model": "spare"}
    span = dict(sdk.spans()[0].attributes)
    assert span.items() >= (expected | {"gen_ai.request.model": "down"}).items()
    assert span["gen_ai.usage.cache_creation.input_tokens"] == 1
    counts = {"input": 7, "output": 2, "cache_read.input": 3, "cache_write.input": 1}
    for kind, count in counts.items():
        [point] = sdk.points(f"gen_ai.client.inference.usage.{kind}_tokens")
        assert point.value == count and point.attributes.items() >= expected.items()
    assert sdk.points("gen_ai.client.inference.duration")[0].count == 1


async def test_a_blocked_answer_has_its_tokens(sdk):
    layers = [sdk.layer(), guardrail(["hack"], on="output")]
    await runner_for(served_by("one", "m", "hack"), model=layers).run("hi")
    span = sdk.spans()[0].attributes
    assert (span["hookstack.outcome"], span["gen_ai.usage.input_tokens"]) == ("blocked", 7)
    assert sum(point.sum for point in sdk.points(gen_ai_metrics.GEN_AI_CLIENT_TOKEN_USAGE)) == 9


async def test_a_rehearsal_makes_no_span(sdk):
    await Stack(sdk.layer()).wrap(Scripted("ok"))(context().rehearsing(), REQUEST)
    assert not sdk.spans()


def test_contents_are_in_the_conventions_form_without_media_bytes(sdk):
    request = ModelRequest([Message.user("look", Media("image/png", b"pixels"))])
    probe(sdk.layer(contents=True), request, [Thought("hm"), ToolCall("t", {"a": 1}, "c1")])
    attributes = sdk.spans()[0].attributes
    asked = [{"type": "text", "content": "look"}, {"type": "media", "mime_type": "image/png"}]
    said = [
        {"type": "reasoning", "content": "hm"},
        {"type": "tool_call", "id": "c1", "name": "t", "arguments": {"a": 1}},
    ]
    assert json.loads(attributes["gen_ai.input.messages"]) == [{"role": "user", "parts": asked}]
    assert json.loads(attributes["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": said, "finish_reason": "stop"}
    ]


@pytest.mark.scenario(6)
async def test_a_failure_marks_each_span_and_keeps_its_text_out(sdk):
    error = ModelError("it quotes the user")
    result = await OneUser(Agent("a", model=Scripted(error)), hooks=sdk.hooks()).run("hi")
    assert result.failure() == error
    ends = [(it.status.status_code, it.attributes["error.type"]) for it in sdk.spans()]
    assert ends == [(StatusCode.ERROR, "ModelError")] * 3
    assert not any("quotes" in it.to_json() for it in sdk.spans())


def test_a_refusal_is_no_error(sdk):
    probe(sdk.layer(), REQUEST, Blocked("no"))
    [span] = sdk.spans()
    assert span.status.is_unset and span.attributes["hookstack.outcome"] == "blocked"


async def test_closing_a_stream_ends_every_span(sdk, caplog):
    async def endless(ctx, request):
        await Scripted("first")(ctx, request)
        await asyncio.Event().wait()

    stream = OneUser(Agent("a", model=endless), hooks=sdk.hooks()).stream("hi")
    await anext(stream)
    await stream.aclose()
    assert [it.attributes["hookstack.outcome"] for it in sdk.spans()] == ["cancelled"] * 3
    assert caplog.records == []


@pytest.mark.scenario(7)
async def test_metrics_count_every_call_and_only_real_tokens(sdk):
    model = Scripted(ModelError(retryable=True), "ok", usage=Usage(7, 2))
    runner = runner_for(model, model=[retry(delay=0), sdk.layer(), cache()])
    for session in "12":
        await runner.run("hi", session_id=session)
    durations = sdk.points(gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION)
    tokens = sdk.points(gen_ai_metrics.GEN_AI_CLIENT_TOKEN_USAGE)
    counts = {it.attributes["hookstack.outcome"]: it.count for it in durations}
    assert counts == {"failed": 1, "ok": 1, "cached": 1}
    assert {it.attributes["gen_ai.token.type"]: it.sum for it in tokens} == {
        "input": 7,
        "output": 2,
    }


async def test_made_up_tools_share_one_time_series(sdk):
    await runner_for(Scripted([ToolCall("x"), ToolCall("y")], "ok"), tool=[sdk.layer()]).run("hi")
    [point] = sdk.points(gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION)
    assert (point.attributes["gen_ai.tool.name"], point.count) == ("(unknown)", 2)


def test_it_works_with_no_provider_set_up():
    assert probe(otel(), REQUEST, ["o", "k"]).chunks == ["o", "k"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.trace", None)
    with pytest.raises(ImportError, match=r"hookstack\[otel\]"):
        otel()


def test_contents_must_be_a_bool():
    with pytest.raises(TypeError, match="contents"):
        otel(contents="false")
