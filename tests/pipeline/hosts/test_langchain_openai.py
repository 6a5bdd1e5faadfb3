"""LangChain with a real provider's package and SDK, over loopback."""

import json

import pytest

pytest.importorskip("langchain")
pytest.importorskip("langchain_openai")

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from openai import RateLimitError
from pydantic import BaseModel

from middlewares import cache, hide_tools, mask, redact, retry
from pipeline import Blocked, Hooks, ModelError, after
from pipeline.hosts.langchain import middleware, wrap_model
from tests.helpers import ADDRESS
from tests.loopback import Loopback, Reply
from tests.pipeline.hosts.on_langchain import MODES, saying


def pay(to: str) -> str:
    """Pay someone."""
    return f"Paid {to}."


def model_at(server, **options):
    # When collected, its client would close a kept connection on a later test's loop, and fail.
    options["default_headers"] = {"Connection": "close"}
    return ChatOpenAI(model="m", api_key="dummy", base_url=server.url, max_retries=0, **options)


def agent_at(server, hooks, **options):
    model = model_at(server, **options)
    return create_agent(model, [pay], middleware=[middleware(hooks)], checkpointer=InMemorySaver())


def thread(id):
    return {"configurable": {"thread_id": id, "user_id": "ann"}}


def calling(arguments):
    function = {"name": "pay", "arguments": arguments}
    return {"tool_calls": [{"index": 0, "id": "c1", "type": "function", "function": function}]}


def streamed(*deltas):
    choices = [{"delta": {"role": "assistant", **delta}} for delta in deltas]
    choices.append({"delta": {}, "finish_reason": "stop"})
    return Reply(events=[{"choices": [{"index": 0, **it}]} for it in choices])


async def test_every_stream_mode_shows_only_what_left_the_stack():
    replies = [
        Reply({"error": {"message": "Overloaded."}}, 503),
        streamed({"content": "One moment. "}, calling('{"to": "ann"}')),
        streamed({"content": "Write to bob@exa"}, {"content": "mple.com now."}),
    ]
    with Loopback(*replies) as server:
        agent = agent_at(server, Hooks(model=[redact(), cache(), retry(delay=0)]), tags=["main"])
        for id in "missed", "hit":
            events = [it async for it in agent.astream(saying("hi"), thread(id), stream_mode=MODES)]
            text = "".join(it[0].text for mode, it in events if mode == "messages")
            assert text == "One moment. Paid ann.Write to [EMAIL REDACTED] now."
            assert "bob@" not in repr(events)
            _, about = next(it for mode, it in events if mode == "messages")
            assert (about["tags"], about["ls_model_name"]) == (["main"], "m")
            _, asked, result, _ = agent.get_state(thread(id)).values["messages"]
            assert asked.tool_calls[0]["id"] == result.tool_call_id
            assert (result.tool_call_id == "c1") == (id == "missed")
    assert len(server.requests) == 3


def test_a_malformed_call_survives_an_edit_and_is_not_cached():
    with Loopback(streamed({"content": ADDRESS}, calling("to=ann"))) as server:
        agent = agent_at(server, Hooks(model=[redact(), cache()]), streaming=True)
        for id in "ab":
            said = agent.invoke(saying("hi"), thread(id))["messages"][1]
            assert (said.text, said.invalid_tool_calls[0]["args"]) == ("[EMAIL REDACTED]", "to=ann")
    assert len(server.requests) == 2


def test_an_edited_call_keeps_the_item_id_that_ties_it_to_its_reasoning():
    def response(id, *output):
        return Reply({"id": id, "object": "response", "status": "completed", "output": output})

    reasoning = {"type": "reasoning", "id": "rs_1", "summary": []}
    call = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "pay"}
    call["arguments"] = json.dumps({"to": "[EMAIL_1]"})
    text = {"type": "output_text", "text": "Paid [EMAIL_1].", "annotations": []}
    said = {"type": "message", "id": "msg_1", "role": "assistant", "content": [text]}
    with Loopback(response("resp_1", reasoning, call), response("resp_2", said)) as server:
        agent = agent_at(server, mask(), use_responses_api=True)
        state = agent.invoke(saying(f"Pay {ADDRESS}"), thread("a"))
    assert [it.text for it in state["messages"][2:]] == [f"Paid {ADDRESS}."] * 2
    assert server.requests[1].body["input"][1:3] == [reasoning, call]
    assert ADDRESS not in str(server.requests[1].body)


def answer(content, finish="stop", **more):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **more}}
    return Reply({"model": "m-1", "choices": [choice | {"finish_reason": finish}]})


def test_a_quota_that_is_used_up_is_not_retried():
    error = {"error": {"message": "Pay up.", "code": "insufficient_quota"}}
    with Loopback(Reply(error, 429)) as server, pytest.raises(RateLimitError):
        agent_at(server, Hooks(model=[retry(delay=0)])).invoke(saying("hi"), thread("a"))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("reply", "failure"), [(answer(ADDRESS, "content_filter"), Blocked), (answer(""), ModelError)]
)
def test_a_filtered_or_empty_answer_is_a_failure_and_is_not_cached(reply, failure):
    seen = []

    async def watching(ctx, request, next):
        seen.append(result := await next(ctx, request))
        return result

    with Loopback(reply, answer("ok")) as server:
        agent = agent_at(server, Hooks(model=[watching, cache()]))
        texts = [agent.invoke(saying("hi"), thread(id))["messages"][-1].text for id in "ab"]
    assert texts == ["", "ok"] and isinstance(seen[0].failure(), failure)


@pytest.mark.parametrize(
    "other",
    [{"temperature": 0.9}, {"seed": 1}, {"stop": ["x"]}, {"extra_body": {"top_k": 1}}],
    ids=str,
)
def test_a_models_own_settings_are_in_the_caches_key(other):
    hooks = Hooks(model=[cache()])
    with Loopback(answer("a"), answer("b")) as server:
        agents = [agent_at(server, hooks, **options) for options in ({}, other, {})]
        states = [agent.invoke(saying("hi"), thread("a")) for agent in agents]
    assert [state["messages"][-1].text for state in states] == ["a", "b", "a"]


def test_layers_know_the_provider_and_who_answered():
    seen = []

    def note(ctx, response):
        seen.append((ctx.model.provider, ctx.model.base_url, response.model))
        return response

    with Loopback(answer("a")) as server:
        agent_at(server, Hooks(model=[after(note)])).invoke(saying("hi"), thread("a"))
    assert seen == [("openai", server.url, "m-1")]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_a_wrapped_models_structured_answer_follows_edits_and_cache_hits(method):
    class Contact(BaseModel):
        email: str

    said = json.dumps({"email": ADDRESS})
    call = {"id": "c1", "type": "function", "function": {"name": "Contact", "arguments": said}}
    with Loopback(
        answer(said) if method == "json_schema" else answer(None, tool_calls=[call])
    ) as server:
        model = wrap_model(model_at(server), Hooks(model=[redact(), cache()]))
        asking = model.with_structured_output(Contact, method=method)
        assert [asking.invoke("hi", thread("a")) for _ in "ab"] == [
            Contact(email="[EMAIL REDACTED]")
        ] * 2
    assert len(server.requests) == 1


def test_a_hidden_tool_is_not_offered_or_chosen_by_a_wrapped_model():
    with Loopback(answer("ok")) as server:
        model = wrap_model(model_at(server), Hooks(model=[hide_tools({"pay": ["admin"]})]))
        model.bind_tools([pay], tool_choice="pay").invoke("hi")
    assert "pay" not in str(server.requests[0].body)
