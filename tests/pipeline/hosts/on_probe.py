"""`probe` makes one call, so this strings its calls into turns, as the author of a layer would."""

import asyncio
from collections import defaultdict

from attrs import evolve
from returns.result import Success

from pipeline import Blocked, Denied, Message, ModelRequest, ToolError, tool
from pipeline.runtime import run_tool, unanswered
from pipeline.stores import MemoryStore
from pipeline.testing import context, probe
from pipeline.values.ids import new_id
from tests.pipeline.hosts.on_runner import model_for
from tests.pipeline.hosts.script import Host, Turn


class OnProbe(Host):
    cells = dict.fromkeys(["pause", "partial", "trace", "memory"], "no")
    cannot = {
        "test_clean_text_arrives_before_the_model_ends": "Chunks are given when the call is over.",
        "test_a_renamed_call_is_judged_as_the_call_that_it_became": "A context has one tool.",
        "test_a_tool_layer_knows_what_led_to_the_call": "Nothing led to a call on its own.",
        "test_only_what_is_vouched_for_is_sent": "Nothing led to a call on its own.",
    }

    def __init__(self, script, hooks, tools=()):
        self.model, self.hooks, self.store = model_for(script), hooks, MemoryStore()
        self.tools = {one.name: one for one in map(tool, tools)}
        self.histories = defaultdict(list)

    async def say(self, text, *, user="u1", session="s1", state=None, on_chunk=None):
        ctx = context(state or {}, user_id=user, session_id=session, store=self.store)
        turn, history, new = Turn(), self.histories[user, session], [Message.user(text)]
        try:
            turn.text = await self.rounds(ctx, history, new, turn, bool(on_chunk))
            new.append(Message.model(turn.text))
        except Blocked as block:
            turn.text, new = block.message, new if new[1:] else []
        history += new
        turn.shown += turn.text + "".join(turn.chunks)
        return turn

    async def rounds(self, ctx, history, new, turn, stream):
        while True:
            request = ModelRequest(history + new, "Help.", self.tools.values(), model="scripted")
            probed = await probe(self.hooks.model, request, self.model, ctx=ctx, stream=stream)
            turn.chunks += probed.chunks
            if not isinstance(probed.result, Success):
                raise probed.result.failure()
            said = probed.result.unwrap().message
            calls = [evolve(call, id=new_id()) for call in said.tool_calls]
            if not calls:
                return said.text
            outcomes = await asyncio.gather(*[self.call(ctx, call) for call in calls])
            results = [
                outcome.value_or(None) or unanswered(call, outcome.failure())
                for call, outcome in zip(calls, outcomes, strict=True)
            ]
            new += [Message.model(*calls), Message.tool(*results)]
            for outcome, result in zip(outcomes, results, strict=True):
                if not isinstance(outcome.swap().value_or(None), Denied | ToolError | None):
                    raise outcome.failure()
                if result.final:
                    return result.text

    async def call(self, ctx, call):
        own = ctx.replace(final=context(tool=self.tools[call.name]).final)
        return (await probe(self.hooks.tool, call, run_tool, ctx=own)).result

    async def traced(self, text):
        raise NotImplementedError
