"""Small things that many tests share."""

from pipeline import Agent, Done, Hooks, Message, ModelRequest, Runner, TextChunk, after, streaming

REQUEST = ModelRequest([Message.user("hi")])
ADDRESS = "bob@example.com"


def _for_one_user(method):
    return lambda self, *args, **ids: method(self, *args, **{"user_id": "default", **ids})


class OneUser(Runner):
    """A runner whose calls that name no user are all the same user's."""

    run, stream = _for_one_user(Runner.run), _for_one_user(Runner.stream)
    session, sessions = _for_one_user(Runner.session), _for_one_user(Runner.sessions)
    resume, delete_session = _for_one_user(Runner.resume), _for_one_user(Runner.delete_session)


def runner_for(model, /, *, tools=(), **layers):
    return OneUser(Agent("a", model=model, tools=tools, hooks=Hooks(**layers)))


async def passing(ctx, payload, next):
    return await next(ctx, payload)


def naive_redactor():
    return after(lambda ctx, value: value.map_text(lambda text: text.replace(ADDRESS, "[X]")))


def recording(name, seen):
    """A streaming layer that notes when it is entered and left."""

    @streaming
    async def layer(ctx, payload, next):
        seen.append(f"{name}>")
        try:
            return await next(ctx, payload)
        finally:
            seen.append(f"<{name}")

    return layer


async def drain(stream):
    """A stream's chunks as text, and its result."""
    events = [event async for event in stream]
    assert isinstance(events[-1], Done)
    return [event.text for event in events if isinstance(event, TextChunk)], events[-1].result


async def history(runner, **ids):
    return (await runner.session(**ids)).messages


def results_in(messages):
    return [result for message in messages for result in message.tool_results]


def assert_valid(messages):
    """Each message's calls are answered, in order, by the next one."""
    for message, following in zip(messages, [*messages[1:], Message.user("end")], strict=True):
        assert message.parts
        assert [c.id for c in message.tool_calls] == [r.call_id for r in following.tool_results]
