import asyncio
import json
import ssl
from itertools import count

import agents
import openai
from agents import Agent, OpenAIResponsesModel, Runner, RunState, SQLiteSession, function_tool

from pipeline import Approve, Reject
from pipeline.hosts.openai_agents import decide, wrap
from tests.loopback import Loopback, Reply
from tests.pipeline.hosts.script import OVERLOADED, Host, Turn, Waiting

agents.set_tracing_disabled(True)
agents.set_trace_processors([])

TLS = ssl.create_default_context()  # Unused, but slow to make for each client.
USAGE = {
    "input_tokens": 10,
    "output_tokens": 5,
    "total_tokens": 15,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


def response(output, **fields):
    made = {"id": "resp_1", "object": "response", "created_at": 1, "model": "gpt-test"}
    made |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "usage": USAGE}
    return made | {"status": "completed", "output": output} | fields


def serving(script):
    """A `Loopback` reply that plays the script as the Responses API would.

    An answer may also be a `Reply`, and a piece may be an output item.
    """
    numbers = vars(script).setdefault("numbers", count())  # Several servers may play it.

    def events(pieces):
        output, message = [], None
        yield {"type": "response.created", "response": response([], status="in_progress")}
        for piece in pieces:
            if callable(piece):
                piece()
                continue
            if isinstance(piece, dict):
                output.append(piece)
            elif not isinstance(piece, str):
                number, arguments = next(numbers), piece.malformed or json.dumps(piece.args)
                call = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}"}
                output.append(call | {"name": piece.name, "arguments": arguments})
            elif message is None:
                opened = {"type": "message", "id": f"msg_{next(numbers)}", "role": "assistant"}
                opened |= {"status": "in_progress", "content": []}
                place = {"item_id": opened["id"], "output_index": len(output), "content_index": 0}
                yield {"type": "response.output_item.added", "item": opened, **place}
                text = {"type": "output_text", "text": "", "annotations": []}
                yield {"type": "response.content_part.added", "part": dict(text), **place}
                output.append(message := opened | {"status": "completed", "content": [text]})
            if isinstance(piece, str):
                text["text"] += piece
                yield {
                    "type": "response.output_text.delta",
                    "delta": piece,
                    "logprobs": [],
                    **place,
                }
        if message:
            yield {"type": "response.output_text.done", "text": text["text"], **place}
        for index, item in enumerate(output):
            yield {"type": "response.output_item.done", "item": item, "output_index": index}
        yield {"type": "response.completed", "response": response(output)}

    def reply(request):
        pieces = script.answer(request.body)
        if pieces and isinstance(pieces[0], Reply):
            return pieces[0]
        if pieces == [OVERLOADED]:
            return Reply({"error": {"message": "Overloaded."}}, OVERLOADED)
        if request.body.get("stream"):
            return Reply(events=events(pieces))
        return Reply(list(events(pieces))[-1]["response"])

    return reply


def client_for(script):
    """A real client, and a server for as long as it lives."""
    server = Loopback(serving(script))
    http = openai.DefaultAsyncHttpxClient(verify=TLS, trust_env=False)
    client = openai.AsyncOpenAI(
        api_key="dummy", base_url=server.url, max_retries=0, http_client=http
    )
    return server.serve_while_alive(client)


def model_for(script):
    return OpenAIResponsesModel("gpt-test", client_for(script))


async def seen(agent, input, on_chunk=None, **options):
    """The SDK's result, and the `Turn`."""
    turn = Turn()
    if on_chunk:
        result = Runner.run_streamed(agent, input, **options)
        try:
            async for event in result.stream_events():
                data = getattr(event, "data", None)
                turn.shown += repr(data or getattr(getattr(event, "item", None), "raw_item", ""))
                if data and data.type == "response.output_text.delta":
                    turn.chunks.append(data.delta)
                    on_chunk(data.delta)
        finally:  # The SDK does not wait for a run that it has cancelled.
            await asyncio.wait([result.run_loop_task])
    else:
        result = await Runner.run(agent, input, **options)
    turn.text = result.final_output or ""
    turn.shown += repr([item.raw_item for item in result.new_items]) + repr(result.raw_responses)
    turn.pending = [
        Waiting(it.call_id, it.name, json.loads(it.arguments), getattr(it.raw_item, "reason", ""))
        for it in result.interruptions
    ]
    return result, turn


class OnOpenAIAgents(Host):
    column = "OpenAI Agents"
    cells = {"turns": "no", "session": "yes, with a session", "memory": "no"}

    def __init__(self, script, hooks, tools=()):
        offered = [function_tool(fn) for fn in tools]
        agent = Agent("agent", instructions="Help.", model=model_for(script), tools=offered)
        self.agent, self.sessions, self.results = wrap(agent, hooks), {}, {}

    async def say(self, text, *, user="u1", session="s1", state=None, on_chunk=None):
        context = {"user_id": user, "hook_state": state}
        return await self.run(text, user, session, on_chunk, context=context)

    async def resume(self, decisions, *, user="u1", session="s1", on_chunk=None):
        state = await self.state_of(self.results[user, session])
        for item in state.get_interruptions():
            match decisions.get(item.call_id):
                case Approve():
                    state.approve(item)
                case Reject(reason):
                    state.reject(item, rejection_message=reason or None)
                case edit if edit:
                    decide(state, item, edit)
        return await self.run(state, user, session, on_chunk)

    async def state_of(self, result):
        return result.to_state()

    async def run(self, input, user, session, on_chunk, **options):
        if (user, session) not in self.sessions:
            self.sessions[user, session] = SQLiteSession(session)
        options["session"] = self.sessions[user, session]
        self.results[user, session], turn = await seen(self.agent, input, on_chunk, **options)
        return turn


class OnOpenAIAgentsStored(OnOpenAIAgents):
    """Each pause goes through a string."""

    async def state_of(self, result):
        return await RunState.from_string(self.agent, result.to_state().to_string())
