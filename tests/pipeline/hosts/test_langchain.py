"""What is particular to LangChain: its streams, interrupts, messages and structured output."""

import asyncio
import gc
import weakref
from datetime import date
from typing import Annotated

import pytest

pytest.importorskip("langchain")

from attrs import evolve
from langchain.agents import create_agent
from langchain.agents.middleware import before_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.config import get_stream_writer
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import AfterValidator, BaseModel
from returns.result import Success

from middlewares import budget, cache, instruct, mask, redact, retry
from pipeline import (
    Add,
    Crashed,
    Hooks,
    Message,
    ModelResponse,
    ToolCall,
    ToolResult,
    after,
    before,
    guard,
    observe,
)
from pipeline.hosts.langchain import middleware
from pipeline.stores import MemoryStore
from tests.helpers import ADDRESS, passing
from tests.pipeline.hosts.on_langchain import MODES, ScriptedChat, agent_for, saying
from tests.pipeline.hosts.script import Script

THREAD = {"configurable": {"thread_id": "t", "user_id": "ann"}}
PASSING = Hooks(model=[passing], tool=[passing])
REDACTING = Hooks(model=[redact()], tool=[redact()])
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw=="}}
SIGNED = {"type": "thinking", "thinking": "hm", "signature": "sig"}


def strict_saver():
    """As under LANGGRAPH_STRICT_MSGPACK, which is to become the default."""
    return InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=None))


@pytest.fixture
def seen(monkeypatch):
    """The messages of each request that reaches the model."""
    requests, play = [], ScriptedChat._generate

    def generate(self, messages, *rest, **options):
        requests.append(messages)
        return play(self, messages, *rest, **options)

    monkeypatch.setattr(ScriptedChat, "_generate", generate)
    return requests


@tool(response_format="content_and_artifact")
def look_up() -> tuple:
    """Find the contact."""
    return f"Found {ADDRESS}.", {"email": ADDRESS}


@tool("look_up")
def commanding(runtime: ToolRuntime) -> Command:
    """Find the contact, and answer with a command."""
    runtime.stream_writer(ADDRESS)
    get_stream_writer()(ADDRESS)
    found = ToolMessage(f"Found {ADDRESS}.", tool_call_id=runtime.tool_call_id)
    return Command(update={"messages": [found]})


@tool("look_up")
def delegating() -> str:
    """Have another agent find the contact."""
    inner = agent_for(Script(f"Found {ADDRESS}."), None)
    return inner.invoke(saying("find"))["messages"][-1].text


@tool("look_up")
def commanding_loosely(runtime: ToolRuntime) -> Command:
    """Find the contact, and answer with messages as dicts."""
    found = {"role": "tool", "content": f"Found {ADDRESS}.", "tool_call_id": runtime.tool_call_id}
    return Command(update={"messages": [found, {"role": "user", "content": f"Use {ADDRESS}."}]})


@tool("look_up", response_format="content_and_artifact")
def counting_contacts() -> tuple:
    """Count the contacts."""
    return "Found one.", {"email": ADDRESS}


class Listening(BaseCallbackHandler):
    def __init__(self):
        self.heard = []

    def on_llm_new_token(self, token, **_):
        self.heard.append(token)

    on_llm_end = on_tool_end = on_llm_new_token


async def all_modes(agent):
    events = agent.astream(saying("hi"), THREAD, stream_mode=MODES, subgraphs=True)
    return [event async for event in events]


async def all_modes_sync(agent):
    return list(agent.stream(saying("hi"), THREAD, stream_mode=MODES, subgraphs=True))


async def events_v2(agent):
    return [event async for event in agent.astream_events(saying("hi"), THREAD, version="v2")]


async def events_v3(agent):
    return [event async for event in await agent.astream_events(saying("hi"), THREAD, version="v3")]


async def callbacks(agent):
    await agent.ainvoke(saying("hi"), THREAD | {"callbacks": [listener := Listening()]})
    return listener.heard


@pytest.mark.filterwarnings("ignore:.*(beta|deprecated)")
@pytest.mark.parametrize(
    "finder", [look_up, commanding, delegating], ids=lambda it: it.func.__name__
)
@pytest.mark.parametrize("watch", [all_modes, all_modes_sync, events_v2, events_v3, callbacks])
async def test_no_stream_shows_what_a_layer_removed(watch, finder):
    script = Script(ToolCall("look_up"), ["Write to bob@exa", "mple.com now."])
    shown = repr(await watch(agent_for(script, REDACTING, [finder], checkpointer=InMemorySaver())))
    assert "bob@" not in shown and "mple.com" not in shown
    assert "Found [EMAIL REDACTED]." in shown and "Write to [EMAIL REDACTED] now." in shown


@pytest.mark.parametrize(
    "finder", [commanding_loosely, counting_contacts], ids=lambda it: it.func.__name__
)
async def test_what_a_tool_gives_beside_its_result_is_redacted(finder):
    agent = agent_for(Script(ToolCall("look_up"), "ok"), Hooks(tool=[redact()]), [finder])
    shown = repr(await all_modes(agent))
    assert ADDRESS not in shown and "[EMAIL REDACTED]" in shown


async def test_no_stream_shows_private_state():
    options = {"system_prompt": f"Our address is {ADDRESS}.", "checkpointer": InMemorySaver()}
    assert ADDRESS not in repr(await all_modes(agent_for(Script("ok"), mask(), **options)))


def test_a_thread_opens_with_only_the_types_that_langgraph_trusts(caplog):
    agent = agent_for(Script("ok", "[EMAIL_2]"), mask(), checkpointer=strict_saver())
    agent.invoke(saying(ADDRESS), THREAD)
    state = agent.invoke(saying("ann@example.com"), THREAD)
    assert state["messages"][-1].text == "ann@example.com" and "SecretStr" not in caplog.text


def test_the_chunks_add_up_to_the_stored_message():
    script = Script(["One ", "moment. ", ToolCall("look_up", id="c1")], "Done.")
    events = list(agent_for(script, REDACTING, [look_up]).stream(saying("hi"), stream_mode=MODES))
    stored = [it for mode, it in events if mode == "values"][-1]["messages"][1]
    first, *rest = [it[0] for mode, it in events if mode == "messages" and it[0].id == stored.id]
    whole = first + rest
    assert (whole.text, whole.tool_calls) == ("One moment. ", stored.tool_calls)
    assert whole.usage_metadata == stored.usage_metadata


@pytest.mark.parametrize("writes", [False, True])
def test_updates_keep_their_shape(writes):
    async def counting(ctx, payload, next):
        return await next(await ctx.apply(*[Add("n")] * writes), payload)

    hooks = Hooks(model=[counting], tool=[counting])
    agent = agent_for(Script(ToolCall("look_up"), "ok"), hooks, [look_up])
    steps = agent.stream(saying("hi"), stream_mode="updates")
    kinds = [update["messages"][-1].type for step in steps for update in step.values()]
    assert kinds == ["ai", "tool", "ai"]


def test_the_graph_has_no_more_steps_or_checkpoints_than_without_hooks():
    def shape(hooks):
        script = Script(ToolCall("look_up"), "ok")
        agent = agent_for(script, hooks, [look_up], checkpointer=strict_saver())
        agent.invoke(saying("hi"), THREAD)
        return list(agent.get_graph().nodes), [it.next for it in agent.get_state_history(THREAD)]

    assert shape(PASSING) == shape(None)


def noting_who(seen):
    return Hooks(model=[observe(lambda ctx, *_: seen.append((ctx.user_id, dict(ctx.state))))])


@pytest.mark.parametrize("edits", [0, 1, 2])
def test_a_turn_that_stops_before_its_first_call_keeps_its_user_and_state(edits):
    hooks, thread = noting_who(seen := []), {"configurable": {"thread_id": "t"}}
    agent = agent_for(Script("ok"), hooks, checkpointer=strict_saver(), interrupt_before=["model"])
    agent.invoke(saying("hi"), thread, context={"user_id": "ann", "hook_state": {"role": "guest"}})
    for _ in range(edits):
        agent.update_state(thread, saying("And this."))
    agent.invoke(None, thread, context={"user_id": "reviewer"})
    assert seen == [("ann", {"role": "guest"})]


def test_an_input_from_update_state_is_a_new_turn_of_whoever_runs_it():
    hooks, thread = noting_who(seen := []), {"configurable": {"thread_id": "t"}}
    agent = agent_for(Script("ok", "ok"), hooks, checkpointer=strict_saver())
    first = {"user_id": "ann", "hook_state": {"kept": 1, "temp:over": 2}}
    agent.invoke(saying("hi"), thread, context=first)
    agent.update_state(thread, saying("again"), as_node="__start__")
    agent.invoke(None, thread, context={"user_id": "bob"})
    assert seen[1] == ("bob", {"kept": 1})


def test_an_input_from_update_state_gives_a_user_none_of_a_nameless_ones_keys():
    hooks, thread = noting_who(seen := []), {"configurable": {"thread_id": "t"}}
    agent = agent_for(Script("ok", "ok"), hooks, checkpointer=strict_saver())
    agent.invoke(saying("hi"), thread, context={"hook_state": {"user:role": "admin"}})
    agent.update_state(thread, saying("again"), as_node="__start__")
    agent.invoke(None, thread, context={"user_id": "bob"})
    assert seen[1] == ("bob", {})


def test_a_thread_of_format_1_that_has_yet_to_begin_its_turn_goes_on():
    stepping, saver = before_agent(name="hookstack")(lambda *_: None), strict_saver()
    old = create_agent(ScriptedChat(script=Script()), middleware=[stepping], checkpointer=saver)
    old.update_state(THREAD, saying("hi"))
    assert old.get_state(THREAD).next == ("hookstack.before_agent",)
    agent = agent_for(Script("ok"), noting_who(seen := []), checkpointer=saver)
    assert [message.text for message in agent.invoke(None, THREAD)["messages"]] == ["hi", "ok"]
    assert seen == [("ann", {})]


def test_a_tools_own_writes_go_out_if_its_result_is_unchanged():
    agent = agent_for(Script(ToolCall("look_up"), "ok"), PASSING, [commanding])
    assert list(agent.stream(saying("hi"), stream_mode="custom")) == [ADDRESS, ADDRESS]


def test_usage_is_counted_once():
    usage = {"input_tokens": 3, "output_tokens": 1, "total_tokens": 4}
    answer = AIMessage("ok", usage_metadata=usage, response_metadata={"model_name": "m"})
    with get_usage_metadata_callback() as counter:
        agent_for(Script(answer), PASSING).invoke(saying("hi"))
    assert counter.usage_metadata == {"m": usage}


@pytest.mark.scenario(23)
@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("asker", ["tool", "layer"])
async def test_an_interrupt_passes_through_intact(sync, asker):
    answers, counts = [], []

    def ask(*_):
        answers.append(interrupt({"pay": 5}))

    def pay() -> str:
        """Pay."""
        return ask() if asker == "tool" else None

    async def swallowing(ctx, call, next):
        counts.append((await ctx.apply(Add("calls"))).state["calls"])
        return (await next(ctx, call)).lash(lambda _: Success(ToolResult("swallowed")))

    layers = [swallowing, retry(errors=Exception, delay=0)] if asker == "tool" else [guard(ask)]
    script = Script(ToolCall("pay"), "done")
    agent = agent_for(script, Hooks(tool=layers), [pay], checkpointer=strict_saver())
    run = (lambda *it: asyncio.to_thread(agent.invoke, *it)) if sync else agent.ainvoke
    assert [it.value for it in (await run(saying("hi"), THREAD))["__interrupt__"]] == [{"pay": 5}]
    assert (await run(Command(resume="yes"), THREAD))["messages"][-1].text == "done"
    assert answers == ["yes"] and counts == ([1, 1] if asker == "tool" else [])


def test_what_no_layer_touched_is_identical(seen):
    def exchange(hooks):
        seen.clear()
        call = {"name": "look_up", "args": {}, "id": "c1"}
        extras = {"additional_kwargs": {"sig": b"\xff"}, "response_metadata": {"logprobs": [1]}}
        first = AIMessage(
            [SIGNED, call | {"type": "tool_use"}], tool_calls=[call], id="m1", **extras
        )
        system = SystemMessage([{"type": "text", "text": "Help.", **CACHED}])
        agent = agent_for(
            Script(first, AIMessage("ok", id="m2")), hooks, [look_up], system_prompt=system
        )
        asked = [SystemMessage("More.", id="s"), HumanMessage(["look", IMAGE], id="h", name="ann")]
        state = agent.invoke({"messages": asked})
        state["messages"][3].id = None  # LangGraph makes up the id of a tool's message.
        return state, list(seen)

    assert exchange(PASSING) == exchange(None)


@pytest.mark.scenario(27)
def test_an_edit_keeps_all_beside_it(seen):
    def text(words):
        return {"type": "text", "text": words, **CACHED}

    metadata = {"model_name": "m", "logprobs": [ADDRESS]}
    answer = AIMessage([SIGNED, text(ADDRESS)], id="m1", response_metadata=metadata)
    hooks = Hooks(model=[instruct(lambda ctx: "More."), redact(on="both")])
    agent = agent_for(Script(answer), hooks, system_prompt=SystemMessage([text("Help.")]))
    said = agent.invoke({"messages": [HumanMessage([text(ADDRESS), IMAGE], id="h")]})["messages"][
        -1
    ]
    label = text("[EMAIL REDACTED]")
    system = SystemMessage([text("Help."), {"type": "text", "text": "\n\nMore."}])
    assert seen == [[system, HumanMessage([label, IMAGE], id="h")]]
    assert said == AIMessage([SIGNED, label], id="m1", response_metadata={"model_name": "m"})


def test_with_no_user_state_lasts_one_invocation_and_the_cache_passes_through():
    counts = []

    async def counting(ctx, request, next):
        counts.append((await ctx.apply(Add("user:n"), Add("n"))).state)
        return await next(ctx, request)

    agent = agent_for(Script("a", "b"), Hooks(model=[counting, cache()]))
    assert [agent.invoke(saying("hi"))["messages"][-1].text for _ in "ab"] == ["a", "b"]
    assert counts == [{"user:n": 1, "n": 1}] * 2


def test_a_call_that_a_fault_left_open_gets_a_result(seen):
    def fail() -> str:
        """Fail."""
        raise OSError

    agent = agent_for(Script(ToolCall("fail"), "ok"), PASSING, [fail], checkpointer=InMemorySaver())
    with pytest.raises(OSError):
        agent.invoke(saying("hi"), THREAD)
    agent.invoke(saying("again"), THREAD)
    assert [it.type for it in seen[1]] == ["human", "ai", "tool", "human"]


def test_layers_see_an_image_as_media_and_an_edit_keeps_a_harmless_artifact():
    @tool(response_format="content_and_artifact")
    def chart() -> tuple:
        """Draw."""
        return f"For {ADDRESS}.", {"points": [1, 2]}

    parts = []
    watch = observe(lambda ctx, request: parts.extend(request.messages[0].parts))
    agent = agent_for(
        Script(ToolCall("chart"), "ok"), Hooks(model=[watch], tool=[redact()]), [chart]
    )
    result = agent.invoke(saying([IMAGE]))["messages"][2]
    assert (parts[0].mime_type, parts[0].data) == ("image/png", b"\x89PNG")
    assert (result.content, result.artifact) == ("For [EMAIL REDACTED].", {"points": [1, 2]})


def test_an_edit_that_langchain_cannot_follow_fails():
    hooks = Hooks(model=[before(lambda ctx, request: evolve(request, model="other"))])
    with pytest.raises(Crashed, match=r"request\.model"):
        agent_for(Script("ok"), hooks).invoke(saying("hi"))


class Booking(BaseModel):
    day: date


@pytest.mark.parametrize(
    "value", [Booking(day=date(2030, 1, 2)), {"day": date(2030, 1, 2)}], ids=str
)
def test_layers_get_data_where_langchain_makes_a_string(value):
    def book() -> object:
        """Book."""
        return value

    seen = []
    hooks = Hooks(tool=[after(lambda ctx, result: seen.append(result.value) or result)])
    state = agent_for(Script(ToolCall("book"), "ok"), hooks, [book]).invoke(saying("hi"))
    assert seen == [{"day": "2030-01-02"}] and state["messages"][2].content == str(value)


def test_a_structured_answer_that_does_not_fit_is_redacted():
    script = Script(*[ToolCall("Booking", {"day": day}) for day in (ADDRESS, "2030-01-02")])
    state = agent_for(script, REDACTING, response_format=Booking).invoke(saying("hi"))
    assert state["structured_response"].day.year == 2030 and ADDRESS not in repr(state)


def test_an_edited_message_keeps_its_role(seen):
    said = [{"role": "developer", "content": ADDRESS}, ChatMessage(ADDRESS, role="assistant"), "hi"]
    agent_for(Script("ok"), mask()).invoke({"messages": said})
    assert [one.type for one in seen[0]] == ["system", "ai", "human"]
    assert "developer" in repr(seen[0][0]) and ADDRESS not in repr(seen)


@pytest.mark.parametrize("value", [None, True, 3], ids=str)
def test_layers_get_a_scalar_as_it_was(value):
    seen, give = [], tool("give", description="Give.")(lambda: value)
    hooks = Hooks(tool=[after(lambda ctx, result: seen.append(result.value) or result)])
    agent_for(Script(ToolCall("give"), "ok"), hooks, [give]).invoke(saying("hi"))
    assert seen[0] is value


@pytest.mark.parametrize(
    "other",
    [
        [SystemMessage("Help."), HumanMessage("hi", name="bea")],
        [SystemMessage("Help."), ChatMessage("hi", role="critic")],
        [SystemMessage(["Help.", IMAGE]), "hi"],
        ["hi", SystemMessage("Help.")],
    ],
    ids=["name", "role", "image", "order"],
)
def test_all_that_a_model_reads_is_in_the_caches_key(other):
    agent, usual = (
        agent_for(Script("a", "b"), Hooks(model=[cache()])),
        [SystemMessage("Help."), "hi"],
    )
    states = [agent.invoke({"messages": said}, THREAD) for said in (usual, other, usual)]
    assert [state["messages"][-1].text for state in states] == ["a", "b", "a"]


def test_a_stranger_on_a_users_thread_has_none_of_their_keys():
    roles = []
    hooks = Hooks(model=[observe(lambda ctx, _: roles.append(ctx.state.get("user:role")))])
    agent = agent_for(Script("a", "b"), hooks, checkpointer=InMemorySaver())
    for context in {"user_id": "ann", "hook_state": {"user:role": "admin"}}, {}:
        agent.invoke(saying("hi"), {"configurable": {"thread_id": "t"}}, context=context)
    assert roles == ["admin", None]


def test_dropping_a_texts_provider_data_is_an_edit(seen):
    def plain(message):
        return evolve(message, parts=map(str, message.parts))

    hooks = Hooks(
        model=[
            before(lambda ctx, request: evolve(request, messages=map(plain, request.messages))),
            after(lambda ctx, response: evolve(response, message=plain(response.message))),
        ]
    )
    block = {"type": "text", "text": "hi", **CACHED}
    state = agent_for(Script(AIMessage([block])), hooks).invoke(saying([block]))
    assert seen[0][0].content == state["messages"][-1].content == "hi"


def test_an_edit_leaves_no_copy_of_the_old_text():
    cited = {"type": "text", "text": f"Ask {ADDRESS}.", "citations": [{"cited_text": ADDRESS}]}
    thought = {"type": "thinking", "thinking": f"It is {ADDRESS}.", "signature": "sig"}
    answer = AIMessage(
        [thought, cited],
        additional_kwargs={"reasoning_details": [{"type": "reasoning.text", "text": ADDRESS}]},
        response_metadata={"grounding_metadata": {"supports": [{"segment": {"text": ADDRESS}}]}},
    )
    assert ADDRESS not in repr(agent_for(Script(answer), REDACTING).invoke(saying("hi")))


def test_a_tools_validator_runs_on_what_the_model_gave():
    class Amount(BaseModel):
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]

    got = []
    pay = tool("pay", description="Pay.", args_schema=Amount)(lambda cents: got.append(cents))
    hooks = Hooks(tool=[guard(lambda ctx, call: got.append(call.args["cents"]))])
    agent_for(Script(ToolCall("pay", {"cents": 2}), "ok"), hooks, [pay]).invoke(saying("hi"))
    assert got == [200, 200]


def test_a_finished_turn_is_freed():
    runs = []
    hooks = Hooks(model=[observe(lambda ctx, _: runs.append(weakref.ref(ctx.site.run)))]) + mask()
    agent_for(Script("ok"), hooks, checkpointer=InMemorySaver()).invoke(saying(ADDRESS), THREAD)
    agent_for(Script("ok"), PASSING).invoke(saying("hi"))  # A thread holds on to its last job.
    gc.collect()
    assert runs[0]() is None


def test_layers_see_a_message_that_was_edited_in_place_since_the_last_call():
    question, seen = HumanMessage([{"type": "text", "text": "first"}]), []

    @tool
    def edit() -> str:
        """Change the question."""
        question.content[0]["text"] = "second"
        return "Done."

    async def watch(ctx, request, next):
        seen.append(request.messages[0].text)
        return await next(ctx, request)

    agent = agent_for(Script(ToolCall("edit"), "Done."), Hooks(model=[watch]), [edit])
    agent.invoke({"messages": [question]})
    assert seen == ["first", "second"]


@pytest.mark.parametrize("checkpointer", [None, False])
def test_a_call_that_interrupts_a_subgraph_is_counted_once(checkpointer):
    @tool
    def confirm() -> str:
        """Ask."""
        return interrupt("Sure?")

    def answer(ctx, request, next):
        last = request.messages[-1]
        said = last.tool_results[0].text if last.tool_results else ToolCall("confirm", id="c")
        return Success(ModelResponse(Message.model(said)))

    hooks = Hooks(model=[answer], tool=[budget(calls=1, per="user")])
    layers, model = [middleware(hooks, store=MemoryStore())], ScriptedChat(script=Script())
    inner = create_agent(model, [confirm], middleware=layers, checkpointer=checkpointer)
    graph = StateGraph(MessagesState).add_node("inner", inner).set_entry_point("inner")
    outer = graph.compile(strict_saver())
    assert outer.invoke(saying("hi"), THREAD)["__interrupt__"]
    assert outer.invoke(Command(resume="Yes."), THREAD)["messages"][-1].text == "Yes."
