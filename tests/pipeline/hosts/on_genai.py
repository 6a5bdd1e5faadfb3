import asyncio
import ssl

from google import genai

from pipeline import Paused
from pipeline.hosts.genai import wrap
from tests.loopback import Loopback, Reply
from tests.pipeline.hosts.on_runner import waiting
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
    server = Loopback(serving(script))
    return server.serve_while_alive(client_at(server))


class OnGenai(Host):
    column = "google-genai"
    cells = {"turns": "no", "session": "yes, in a chat", "memory": "no"}

    def __init__(self, script, hooks, tools=()):
        self.client = wrap(client_for(script), hooks)
        self.config = {"system_instruction": "Help.", "tools": list(tools)}
        self.chats = {}

    async def say(self, text, *, user="u1", session="s1", state=None, on_chunk=None):
        if (user, session) not in self.chats:
            chats = self.chats_of(self.client.with_user(user, state=state or {}))
            self.chats[user, session] = chats.create(model="gemini-test", config=self.config)
        chat = self.chats[user, session]
        return await self.seen(
            chat.send_message_stream if on_chunk else chat.send_message, text, on_chunk
        )

    async def resume(self, decisions, *, user="u1", session="s1", on_chunk=None):
        chat = self.chats[user, session]
        return await self.seen(chat.resume_stream if on_chunk else chat.resume, decisions, on_chunk)

    async def seen(self, start, given, on_chunk):
        turn = Turn()

        def take(response):
            turn.shown += repr(response.model_dump())
            said = "".join(part.text or "" for part in response.parts or ())
            turn.text += said
            if on_chunk and said:
                turn.chunks.append(said)
                on_chunk(said)

        try:
            await self.read(start, given, take, bool(on_chunk))
        except Paused as paused:
            turn.pending = waiting(paused.pending)
        return turn

    def chats_of(self, client):
        return client.aio.chats

    async def read(self, start, given, take, stream):
        if not stream:
            return take(await start(given))
        async for chunk in await start(given):
            take(chunk)
        return None


class OnGenaiSync(OnGenai):
    cancellable = False

    def chats_of(self, client):
        return client.chats

    async def read(self, start, given, take, stream):
        def blocking():
            for chunk in start(given) if stream else [start(given)]:
                take(chunk)

        await asyncio.to_thread(blocking)
