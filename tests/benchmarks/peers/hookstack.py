"""hookstack: one model and one tool layer per hook, on a default runner that keeps sessions."""

from itertools import count

from returns.result import Success
from workload import ARGS, PROMPT, Case, Counts, Open, Turn, add

from pipeline import Agent, Hooks, Message, ModelResponse, Runner, TextChunk, ToolCall, streaming


def model_layer(counts: Counts):
    @streaming
    async def layer(ctx, request, next):
        counts.before_model += 1
        result = await next(ctx, request)
        counts.after_model += 1
        return result

    return layer


def tool_layer(counts: Counts):
    async def layer(ctx, call, next):
        counts.before_tool += 1
        result = await next(ctx, call)
        counts.after_tool += 1
        return result

    return layer


def build(case: Case) -> Open:
    async def scripted(ctx, request):
        last = request.messages[-1]
        result = last.parts[0].value if last.role == "tool" else None
        chunks = await case.reply(len(request.messages), result)
        if ctx.streaming:
            for chunk in chunks:
                await ctx.send(TextChunk(chunk))
        part = "".join(chunks) if chunks else ToolCall("add", ARGS, id="call")
        return Success(ModelResponse(Message.model(part)))

    hooks = Hooks(model=map(model_layer, case.hooks), tool=map(tool_layer, case.hooks))
    runner = Runner(Agent("agent", model=scripted, tools=[add], hooks=hooks))
    history = [Message("user" if role == "user" else "model", [t]) for role, t in case.history]
    ids = map(str, count())
    finished: list[str] = []

    async def turn() -> list[str]:
        # Each turn opens and seeds a new session, and that is timed with it.
        id = next(ids)
        if case.stream:
            events = runner.stream(PROMPT, session_id=id, history=history)
            received = [event.text async for event in events if isinstance(event, TextChunk)]
        else:
            received = [(await runner.run(PROMPT, session_id=id, history=history)).unwrap().text]
        finished.append(id)
        return received

    async def open_() -> Turn:
        while finished:  # As for ADK, the one peer that also keeps its sessions.
            await runner.delete_session(session_id=finished.pop())
        return turn

    return open_
