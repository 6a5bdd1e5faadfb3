import subprocess
import sys
from html.parser import HTMLParser
from math import inf

import pytest
from attrs import evolve
from returns.result import Failure

from middlewares import cache, guardrail, redact, retry
from pipeline import (
    Agent,
    Hooks,
    Loop,
    Media,
    Message,
    Opaque,
    Paused,
    Reply,
    Runner,
    Session,
    Set,
    Stack,
    Thought,
    ToolCall,
    ToolError,
    Usage,
    after,
    describe,
    streaming,
    when,
)
from pipeline.explore import to_html, waterfall
from pipeline.testing import Scripted
from tests.helpers import passing


class Page(HTMLParser):
    """A picture as a browser reads it. `shown` leaves out what is inside a closed fold."""

    def __init__(self, value):
        super().__init__()
        self.tags, self.attributes, self.open = set(), set(), []
        self.text = self.shown = ""
        self.feed(value._repr_html_())
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        self.open.append("closed" if tag == "details" and "open" not in dict(attributes) else tag)

    def handle_endtag(self, tag):
        assert self.open.pop().replace("closed", "details") == tag

    def handle_data(self, data):
        self.text += data
        inside = zip(self.open, [*self.open[1:], ""], strict=True)
        if all(inner == "summary" for outer, inner in inside if outer == "closed"):
            self.shown += data


def named(name, **options):
    return describe(name, options)(streaming(passing))


def agent(name="a", *answers, **options):
    return Agent(name, model=Scripted(*answers), **options)


async def refund(booking: str) -> str:
    return "done"


def test_a_stack_nests_its_layers_with_their_options():
    stack = Stack(named("outer", size=2), passing, when(lambda ctx, it: True, retry(5)))
    assert str(stack).splitlines() == [
        "Stack",
        "  outer(size=2)",
        "    passing [buffers the stream]",
        "      when(<lambda>, retry)(attempts=5)",
        "        → next",
    ]
    assert Page(stack).shown.split() == [
        *("Stack", "outer", "size=2passing", "buffers", "the", "stream"),
        *("when(<lambda>,", "retry)", "attempts=5next"),
    ]


def test_only_a_stack_with_a_stream_is_said_to_buffer():
    assert "buffers" not in str(Hooks(tool=[passing], handoff=[passing], model=[redact()]))
    assert "buffers" in str(Hooks(run=[redact()]))
    assert "buffers" not in str(Hooks(run=[redact(on="input")]))
    assert "buffers" in str(Hooks(agent=[when(lambda ctx, it: True, passing)]))


def test_a_runner_shows_the_resolved_order_and_whose_each_layer_is():
    helper = agent("helper")
    own = Hooks(run=[named("greet")], model=[named("local")])
    root = agent("root", instructions="Help.", tools=[refund], handoffs=[helper], hooks=own)
    assert str(Runner(root, hooks=Hooks(model=[named("wide")]))).splitlines() == [
        "Runner",
        "  app: default",
        "  store: MemoryStore",
        "  run stack",
        "    greet [agent]",
        "      → the turn",
        "  Agent root",
        "    model: scripted",
        "    instructions: Help.",
        "    tools: refund",
        "    handoffs: helper",
        "    model stack",
        "      wide [runner]",
        "        local [agent]",
        "          → scripted",
        "  Agent helper",
        "    model: scripted",
        "    model stack",
        "      wide [runner]",
        "        → scripted",
    ]


def test_order_warnings_are_shown_even_among_many_agents():
    many = [agent(f"a{index}", instructions="Folded.") for index in range(9)]
    guarded = agent("guarded", hooks=Hooks(model=[guardrail(["hack"])]))
    hooks = Hooks(model=[cache()], waive=["cache-outside-guardrail"])
    runner = Runner(Loop("all", [*many, guarded]), hooks=hooks)
    for form in str(runner), Page(runner).shown:
        assert form.count("cache is outside guardrail") == 1
    assert "Folded." not in Page(runner).shown
    assert "cache is outside guardrail" in Page(Stack(cache(), guardrail(["hack"]))).shown


def test_a_warning_about_two_stacks_is_shown():
    outer = describe("outer", inside={"*:inner": "it must not be"})(passing)
    root = agent(handoffs=[agent("b", hooks=Hooks(tool=[named("inner")]))])
    runner = Runner(root, hooks=Hooks(run=[outer], waive=["outer-outside-inner"]))
    assert str(runner).count("outer is outside inner") == 1


def test_layers_that_can_never_run_are_pointed_out():
    child = agent("child", hooks=Hooks(run=[passing]))
    loop = Loop(
        "loop", [child], hooks=Hooks(run=[passing], model=[passing], waive=["passing-never-runs"])
    )
    for value in loop, Runner(loop):
        assert "The `model` layers of loop never run" in str(value)
        assert "The `run` layers of child never run" in str(value)
        assert "The `run` layers of loop" not in str(value)


def test_settings_private_state_and_provider_data_are_never_drawn():
    secretive = agent(settings={"key": "s3cret"}, provider_tools=[{"token": "s3cret"}])
    parts = Media("image/png", b"s3cret"), Opaque({"a": "s3cret"}), Thought("Hm.", {"b": "s3cret"})
    session = Session((Message.model(*parts),), {"private:map": "s3cret", "seat": "12A"}, ())
    for value in secretive, Runner(secretive), session:
        assert "s3cret" not in str(value) + to_html(value)
    assert str(session).splitlines() == [
        "media: image/png, 6 bytes",
        "opaque: provider data",
        "thought: Hm.",
        "state['seat']: \"12A\"",
    ]


def test_replies():
    reply = Reply("Hello.", agent_name="support", usage=Usage(1200, 3), output={"a": 1})
    assert str(reply) == "support: Hello.\noutput: {'a': 1}\ntokens: 1,200 in, 3 out"
    assert str(Reply("No.", status="blocked")) == "blocked: No."
    assert str(Reply()) == str(Message.model()) == "model: "


async def test_a_pause_shows_the_call_and_its_id():
    async def ask(ctx, call, next):
        return Failure(Paused("Sure?"))

    call = ToolCall("refund", {"booking": "BK001"})
    runner = Runner(agent("a", call, tools=[refund], hooks=Hooks(tool=[ask])))
    reply = (await runner.run("hi", user_id="u")).unwrap()
    expected = f'pending: refund(booking="BK001")\n  approval: Sure?\n  id: {reply.pending[0].id}'
    assert str(reply) == expected
    assert str(await runner.session(user_id="u")).endswith(expected)


async def test_all_text_stays_text():
    nasty = '"><img src=x></div>&amp;\x1b[2J\u202e\ud800\nuser: forged'

    async def fail(text: str, ctx) -> str:
        await ctx.apply(Set(nasty, nasty))
        raise ToolError(nasty)

    edit = after(lambda ctx, it: it.map_text(lambda text: text + nasty))
    hooks = Hooks(model=[named(nasty, option=nasty), edit])
    model = Scripted(ToolCall("fail", {"text": nasty}), nasty, name=nasty)
    one = Agent("a", model=model, instructions=nasty, tools=[fail], hooks=hooks)
    runner = Runner(one)
    reply = (await runner.run(nasty.replace("\ud800", ""), user_id="u", trace=True)).unwrap()
    session = await runner.session(user_id="u")
    for value in hooks.model, hooks, one, runner, reply, reply.message, reply.trace, session:
        page = Page(value)
        assert page.tags <= {"div", "span", "b", "details", "summary", "ins", "del"}
        assert page.attributes <= {"style", "class", "open"}
        for form in page.text, str(value):
            assert '"><img src=x></div>&amp;\\x1b[2J\\u202e' in form
            assert not set(form) & set("\x1b\u202e\ud800")
        assert "\nuser: forged" not in str(value)


async def test_fifty_layers_and_two_hundred_messages_stay_short_and_lose_nothing(monkeypatch):
    monkeypatch.setattr(waterfall, "_SLOW", inf)  # Or a busy machine would unfold a layer.

    def shout(ctx, request, next):
        edited = [it.map_text(str.upper) for it in request.messages]
        return next(ctx, evolve(request, messages=edited))

    layers = [named(f"layer{index}") for index in range(49)]
    runner = Runner(agent("a", "long " * 5000 + "end", hooks=Hooks(model=[*layers, shout])))
    history = [Message.user(f"message {index}.") for index in range(200)]
    trace = (await runner.run("hi", history=history, user_id="u", trace=True)).unwrap().trace
    assert "50. shout" in Page(runner).shown
    assert max(map(len, str(runner).splitlines())) < 60
    session = await runner.session(user_id="u")
    for value, folded in (session, ["message 0.", "end"]), (trace, ["MESSAGE 0.", "layer48"]):
        page = Page(value)
        assert len(page.shown) < 5000
        assert "199" in page.shown
        assert all(it in page.text and f"{it} " not in page.shown for it in folded)
    assert len(str(trace).splitlines()) < 20


def test_what_has_no_picture_is_refused():
    with pytest.raises(TypeError, match="A str has no picture"):
        to_html("<b>")


def test_drawing_is_loaded_only_when_it_is_used():
    code = "import sys, pipeline; assert 'pipeline.explore' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
