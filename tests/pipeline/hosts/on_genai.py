import asyncio
import ssl
import weakref

from google import genai

from pipeline.hosts.genai import wrap
from pipeline.stores import MemoryStore
from tests.loopback import Loopback, Reply
from tests.pipeline.hosts.script import OVERLOADED, Host, Turn

TLS = {"verify": ssl.create_default_context()}  # Unused, but slow to make for each client.
ENDING = {"usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5}}


def body(*parts, **candidate):
    return {"candidates": [{"content": {"role": "model", "parts": parts}, **candidate}]}


def serving(script):
    """A `Loopback` reply that plays the script as Gemini would. An answer may also be a `Reply`."""

    def parts(pieces):
        for piece in pieces:
            if callable(piece):
                piece()
            elif isinstance(piece, str):
                yield {"text": piece}
            else:
                yield {"functionCall": {"name": piece.name, "args": piece.args}}

    def chunks(pieces):
        yield from map(body, parts(pieces))
        yield body({"text": ""}, finishReason="STOP") | ENDING

    def reply(request):
        pieces = script.answer(request.body)
        if isinstance(pieces[0], Reply):
            return pieces[0]
        if pieces == [OVERLOADED]:
            return Reply({"error": {"code": OVERLOADED, "message": "Overloaded."}}, OVERLOADED)
        if "stream" in request.path:
            return Reply(events=chunks(pieces))
        return Reply(body(*parts(pieces), finishReason="STOP") | ENDING)

    return reply


def client_at(server):
    tls = {"client_args": TLS, "async_client_args": TLS | {"ssl": TLS["verify"]}}
    return genai.Client(
        api_key="dummy", vertexai=False, http_options={"base_url": server.url} | tls
    )


def client_for(script):
    """A real client, and a server for as long as it lives."""
    server = Loopback(serving(script)).__enter__()
    weakref.finalize(client := client_at(server), server.__exit__)
    return client


class OnGenai(Host):
    column = "google-genai"
    cells = {
        "turns": "no",
        "pause": "no",
        "partial": "no",
        "trace": "no",
        "session": "yes, in a chat",
        "user": "yes, with `store=`",
        "artifacts": "yes, with `store=`",
        "memory": "yes, with `store=`",
    }

    def __init__(self, script, hooks, tools=()):
        self.client = wrap(client_for(script), hooks, store=MemoryStore())
        self.config = {"system_instruction": "Help.", "tools": list(tools)}
        self.chats = {}

    async def say(self, text, *, user="u1", session="s1", state=None, on_chunk=None):
        turn = Turn()

        def take(response):
            turn.shown += repr(response.model_dump())
            said = "".join(part.text or "" for part in response.parts or ())
            turn.text += said
            if on_chunk and said:
                turn.chunks.append(said)
                on_chunk(said)

        if (user, session) not in self.chats:
            chats = self.chats_of(self.client.with_user(user, state=state or {}))
            self.chats[user, session] = chats.create(model="gemini-test", config=self.config)
        await self.send(self.chats[user, session], text, take, bool(on_chunk))
        return turn

    def chats_of(self, client):
        return client.aio.chats

    async def send(self, chat, text, take, stream):
        if not stream:
            return take(await chat.send_message(text))
        async for chunk in await chat.send_message_stream(text):
            take(chunk)
        return None


class OnGenaiSync(OnGenai):
    cancellable = False

    def chats_of(self, client):
        return client.chats

    async def send(self, chat, text, take, stream):
        def blocking():
            for chunk in chat.send_message_stream(text) if stream else [chat.send_message(text)]:
                take(chunk)

        await asyncio.to_thread(blocking)
