"""What the models behind an HTTP API share: keys, connections, and getting a request accepted."""

import asyncio
import logging
import os
import weakref
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import aclosing
from typing import Any, ClassVar, Generic, Protocol, TypeVar
from urllib.parse import parse_qsl, urlsplit

from attrs import evolve, frozen

from pipeline.formats.errors import failure_of, malformed, reported
from pipeline.formats.history import Json, well_formed
from pipeline.formats.schemas import needs_box, prompted, unboxed
from pipeline.formats.settings import own_settings, own_tools
from pipeline.models.base import Bill, BuiltIn, Pieces, as_json
from pipeline.models.concessions import COMMON, Concession, called_for
from pipeline.values.failures import HookError, ModelError
from pipeline.values.fences import is_json, unfenced
from pipeline.values.frozen import map_strings
from pipeline.values.messages import Message
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.usage import Usage

T = TypeVar("T")

logger = logging.getLogger("pipeline.models")

NO_KEY = "none"  # A local server needs none, but the SDKs insist on one.
_CONNECT_TIMEOUT = 10.0
_MAX_REMEMBERED = 256
_AS_JSON = Message.user("Give that answer as JSON alone.")


@frozen(repr=False)
class Endpoint:
    """An address and its key, as they were given or else as the environment has them now.

    The environment's keys are for the address that it names, or else for the provider's own.
    """

    given_key: str
    given_url: str
    key_variables: tuple[str, ...]
    url_variable: str
    own_url: str

    @property
    def url(self) -> str:
        """The address, or "" for the provider's own."""
        url = self.given_url or _variable(self.url_variable)
        return "" if _place(url) == _place(self.own_url) else url

    @property
    def is_the_environments(self) -> bool:
        """Whether the environment's credentials are meant for this address."""
        named = _variable(self.url_variable) or self.own_url
        return _place(self.given_url or named) == _place(named)

    @property
    def key(self) -> str:
        """The key to send, or ""."""
        if self.given_key or not self.is_the_environments:
            return self.given_key
        return next(filter(None, map(_variable, self.key_variables)), "")

    @property
    def advice(self) -> str:
        """How to give a key."""
        if self.is_the_environments:
            return f"Pass `api_key`, or set {self.key_variables[-1]}."
        return (
            f"Pass `api_key`. The key in {self.key_variables[-1]} goes only to the provider, or to "
            f"the address in {self.url_variable}."
        )


def _variable(name: str) -> str:
    return os.getenv(name, "").strip()


def _place(url: str) -> tuple[str, str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower(), parts.path.rstrip("/")


def checked_key(key: str | None) -> str:
    """The key without the white space that it was pasted with."""
    if key is not None and not (
        isinstance(key, str) and key.isascii() and key.strip().isprintable()
    ):
        raise ValueError("The API key must be a str of printable ASCII. Copy it again.")
    return (key or "").strip()


def checked_url(url: str | None) -> str:
    """The URL, if it is one."""
    text = str(url or "").strip()
    if text and not text.lower().startswith(("http://", "https://")):
        raise ValueError("`base_url` must start with http:// or https://.")
    return text


class PerLoop(Generic[T]):
    """A client for each event loop, as connections belong to the loop that opened them.

    `connect` yields one and then closes it. A loop resumes such generators as it shuts down.
    """

    def __init__(self, connect: Callable[[], AsyncIterator[T]]) -> None:
        self._connect = connect
        self._open: dict[asyncio.AbstractEventLoop, tuple[T, object]] = {}
        # Collected along with a dropped model, a socket would be closed behind its loop's back, and
        # the next connection to get its number would hang. This way the loop closes the client.
        weakref.finalize(self, self._open.clear).atexit = False

    async def get(self) -> T:
        """The running loop's client."""
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            for closed in [other for other in list(self._open) if other.is_closed()]:
                self._open.pop(closed, None)
            holder = self._connect()
            self._open[loop] = await anext(holder), holder
        return self._open[loop][0]


class Hosted(BuiltIn):
    """A model that a subclass completes with `_body` and `_send`."""

    _maker: ClassVar[str]  # Whose `provider_tools` it takes.
    _cap: ClassVar[str]  # Its setting for the most tokens of output.
    _boxes: ClassVar[bool] = True  # Whether an output that is no object is sent for inside one.
    _concessions: ClassVar[Sequence[Concession]] = COMMON

    def __init__(
        self, name: str, timeout: float | None, endpoint: Endpoint, settings: Collection[str]
    ) -> None:
        super().__init__(name, timeout)
        self._endpoint, self._settings = endpoint, settings
        self._learnt: dict[object, list[Concession]] = {}

    @property
    def base_url(self) -> str:
        return self._endpoint.url

    def _answer(self, request: ModelRequest, streamed: bool, bill: Bill) -> Pieces:
        typed = request.output_schema is not None
        return (self._typed if typed else self._accepted)(request, streamed, bill)

    async def _typed(self, request: ModelRequest, streamed: bool, bill: Bill) -> Pieces:
        """If tools kept the schema from being enforced and prose came, ask again without them."""
        enforced = self._enforces(request)
        first = self._accepted(request if enforced else prompted(request), streamed, bill)
        async with aclosing(as_json(first)) as pieces:
            async for piece in pieces:
                if isinstance(piece, str):
                    yield piece
                else:
                    response = piece
        messages = [*request.messages, response.message, _AS_JSON]
        again = evolve(request, messages=messages, tools=(), provider_tools=[])
        if enforced or not (_is_prose(response) and self._enforces(again)):
            yield response
            return
        async with aclosing(as_json(self._accepted(again, streamed, bill))) as pieces:
            async for piece in pieces:
                yield piece

    async def _accepted(self, request: ModelRequest, streamed: bool, bill: Bill) -> Pieces:
        """Send a request, and for as long as it is refused, the next plainer form of it."""
        settings = own_settings(request.settings, self._settings, self._cap)
        tools = own_tools(request.provider_tools, self._maker)
        request = evolve(request, settings=settings, provider_tools=tools)
        topic = self.name, request.output_schema
        made = list(self._learnt.get(topic) or self._presumed())
        while True:
            body, boxed = self._conceding(request, made)
            bill.next_request()
            before, begun = bill.usage, False
            try:
                async with aclosing(self._send(body, streamed, bill)) as pieces:
                    async for piece in pieces:
                        if isinstance(piece, ModelResponse):
                            self._remember(topic, made)
                            yield piece.map_text(_unboxed) if boxed else piece
                        elif piece and not boxed:
                            begun = True
                            yield piece
                return
            except Exception as error:
                failure = self._explain(error)
            untried = [each for each in self._concessions if each not in made]
            for concession in () if begun or bill.usage != before else called_for(failure, untried):
                if self._conceding(request, [*made, concession])[0] != body:
                    logger.warning("%r refused a request. It goes again %s.", self, concession.how)
                    made.append(concession)
                    break
            else:
                raise failure

    def _conceding(self, request: ModelRequest, made: Sequence[Concession]) -> tuple[Json, bool]:
        """What to send, and whether the output will come inside an object."""
        for concession in made:
            request = concession.request(request)
        body = self._body(request)
        for concession in made:
            body = concession.body(body)
        schema = request.output_schema
        return body, self._boxes and schema is not None and needs_box(schema)

    def _remember(self, topic: object, made: Sequence[Concession]) -> None:
        if lasting := [concession for concession in made if not concession.stored]:
            if len(self._learnt) > _MAX_REMEMBERED:
                self._learnt.clear()
            self._learnt[topic] = lasting

    def _explain(self, error: Exception) -> HookError:
        failure = failure_of(error, key=self._endpoint.key, otherwise=malformed(error))
        if len(self._endpoint.key) > 4:  # A format that reads an error does not know the key.
            failure = evolve(
                failure, message=failure.message.replace(self._endpoint.key, "[API key]")
            )
        if getattr(failure, "status", None) in (401, 403) and failure is not error:
            advice = "" if self._endpoint.key or not self.base_url else self._endpoint.advice
            return evolve(failure, message=f"{failure.message} {advice}".strip())
        return failure

    def _presumed(self) -> Sequence[Concession]:
        """What this model is known to need, before any refusal."""
        return ()

    def _enforces(self, request: ModelRequest) -> bool:
        """Whether the server can hold its answer to the request's `output_schema`."""
        return True

    @abstractmethod
    def _body(self, request: ModelRequest) -> Json:
        """All that is sent for a request, whose settings and tools are this provider's."""

    @abstractmethod
    def _send(self, body: Json, streamed: bool, bill: Bill) -> Pieces:
        """The answer to that."""


def _is_prose(response: ModelResponse) -> bool:
    text = response.text.strip()
    if response.message.tool_calls or response.finish_reason != "stop":
        return False
    return text[:1] not in ("", "{", "[") and not is_json(text)


def _unboxed(text: str) -> str:
    return unboxed(unfenced(text))


class Reader(Protocol):
    """Puts an answer together from a stream's events, or from one whole body."""

    usage: Usage
    model: str

    def __init__(self, server: str) -> None: ...
    def add(self, event: Json, /) -> str: ...
    def response(self, streamed: bool) -> ModelResponse: ...


class Posted(Hosted):
    """A model whose SDK, `openai` or `anthropic`, is given finished JSON to post.

    Their typed methods would walk every old message again on each call, and take only the settings
    that their version knows.
    """

    _path: ClassVar[str]
    _format: ClassVar[str]  # Names its provider data.
    _write: ClassVar[Callable[[ModelRequest, str], Json]]
    _reader: ClassVar[type[Reader]]
    _sdk: Any
    _clients: PerLoop[Any]

    @property
    def _server(self) -> str:
        """The key of what only this server is to be sent again."""
        url = self.base_url
        return f"{self._format}:{urlsplit(url).hostname}" if url else self._format

    def _body(self, request: ModelRequest) -> Json:
        body = type(self)._write(request, self._server)
        for name in ("extra_body", "extra_headers", "extra_query"):
            if not isinstance(body.get(name) or {}, dict):
                raise ModelError(f"The setting `{name}` must be a dict.")
        history = {name: body[name] for name in body.keys() & {"messages", "input"}}
        body |= (body.pop("extra_body", None) or {}) | history
        if not body.get("tools"):  # A layer may have taken them away, and these would be refused.
            body.pop("tool_choice", None)
            body.pop("parallel_tool_calls", None)
        return body | {"model": self.name}

    async def _send(self, body: Json, streamed: bool, bill: Bill) -> Pieces:
        answer = self._reader(self._server)
        try:
            received = await self._post(body, streamed)
        except UnicodeEncodeError:
            received = await self._post(map_strings(body, well_formed), streamed)
        if streamed:
            async with received:
                async for event in received:
                    text = answer.add(event)
                    bill.note(answer.usage, answer.model)
                    yield text
        else:
            answer.add(received)
            bill.note(answer.usage, answer.model)
            if received.get("error"):
                raise reported(None, received, keys=[self._endpoint.key])
        yield answer.response(streamed)

    async def _post(self, body: Json, streamed: bool) -> Any:
        body = {name: value for name, value in body.items() if streamed or name != "stream_options"}
        options = {
            "headers": body.pop("extra_headers", None) or {},
            "params": body.pop("extra_query", None) or {},
            "security": {"bearer_auth": True},
        }
        return await (await self._clients.get()).post(
            self._path,
            body=body | {"stream": True} if streamed else body,
            options=options,
            cast_to=object,
            stream=streamed,
            stream_cls=self._sdk.AsyncStream[object],
        )


def client_options(sdk: Any, endpoint: Endpoint, headers_variable: str) -> Json:
    """The arguments for a client of `openai` or `anthropic`, but for its key."""
    address, _, query = (endpoint.url or endpoint.own_url).partition("?")
    # The SDKs send the headers in this variable to any address, and they may hold keys.
    lines = "" if endpoint.is_the_environments else _variable(headers_variable)
    names = {line.partition(":")[0].strip() for line in lines.splitlines()}
    ours = {
        "authorization": f"Bearer {endpoint.key or NO_KEY}",
        "x-api-key": endpoint.key or NO_KEY,
    }
    return {
        "base_url": address,
        "default_query": dict(parse_qsl(query)),
        "default_headers": {name: ours.get(name.lower(), sdk.Omit()) for name in names},
        "timeout": sdk.Timeout(None, connect=_CONNECT_TIMEOUT),
        "max_retries": 0,  # Retrying is a layer's job.
        # The SDK's own, when collected, tries to close its connections on whichever loop runs.
        "http_client": sdk.DefaultAsyncHttpxClient(),
    }
