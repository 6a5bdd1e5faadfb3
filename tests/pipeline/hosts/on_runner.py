from returns.result import Failure, Success

from pipeline import Agent, Done, Message, ModelError, ModelResponse, Runner, TextChunk, Usage
from tests.pipeline.hosts.script import Host, Overloaded, Turn, Waiting


def model_for(script):
    async def model(ctx, request):
        parts = []
        try:
            async for piece in script.aplay(request):
                parts.append(piece)
                if isinstance(piece, str):
                    await ctx.send(TextChunk(piece))
        except Overloaded as error:
            return Failure(ModelError("Overloaded.", retryable=True, cause=error))
        return Success(ModelResponse(Message.model(*parts), Usage(10, 5)))

    return model


class OnRunner(Host):
    column = "Runner"

    def __init__(self, script, hooks, tools=()):
        model = model_for(script)
        self.runner = Runner(
            Agent("a", model=model, instructions="Help.", tools=tools), hooks=hooks
        )

    async def say(self, text, *, user="u1", session="s1", state=None, on_chunk=None):
        start = self.runner.stream if on_chunk else self.runner.run
        return await seen(start(text, user_id=user, session_id=session, state=state), on_chunk)

    async def resume(self, decisions, *, user="u1", session="s1", on_chunk=None):
        start = self.runner.resume_stream if on_chunk else self.runner.resume
        return await seen(start(decisions, user_id=user, session_id=session), on_chunk)

    async def traced(self, text):
        return (await self.runner.run(text, trace=True)).unwrap().trace


async def seen(started, on_chunk):
    turn = Turn()
    if on_chunk:
        async for event in started:
            turn.shown += repr(event)
            if isinstance(event, TextChunk):
                turn.chunks.append(event.text)
                on_chunk(event.text)
            elif isinstance(event, Done):
                result = event.result
    else:
        result = await started
    if isinstance(result, Failure):
        raise result.failure()
    reply = result.unwrap()
    turn.text, turn.pending = reply.text, waiting(reply.pending)
    turn.shown += repr(result)
    return turn


def waiting(pending):
    return [Waiting(one.id, one.call.name, dict(one.call.args), one.reason) for one in pending]
