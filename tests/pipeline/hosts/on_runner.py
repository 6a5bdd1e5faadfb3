from returns.result import Failure, Success

from pipeline import Agent, Done, Message, ModelError, ModelResponse, Runner, TextChunk, Usage
from tests.pipeline.hosts.script import Host, Overloaded, Turn


class OnRunner(Host):
    column = "Runner"

    def __init__(self, script, hooks, tools=()):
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

        self.runner = Runner(
            Agent("a", model=model, instructions="Help.", tools=tools), hooks=hooks
        )

    async def say(self, text, *, user="u1", session="s1", state=None, on_chunk=None):
        turn, asked = Turn(), {"user_id": user, "session_id": session, "state": state or {}}
        if on_chunk:
            async for event in self.runner.stream(text, **asked):
                turn.shown += repr(event)
                if isinstance(event, TextChunk):
                    turn.chunks.append(event.text)
                    on_chunk(event.text)
                elif isinstance(event, Done):
                    result = event.result
        else:
            result = await self.runner.run(text, **asked)
        if isinstance(result, Failure):
            raise result.failure()
        turn.text = result.unwrap().text
        turn.shown += repr(result)
        return turn
