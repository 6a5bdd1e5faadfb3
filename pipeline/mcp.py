"""The tools of an MCP server, as tools of an agent."""

import asyncio
import base64
import concurrent.futures
import contextvars
import hashlib
import json
import logging
import os
import re
import shutil
import sys
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar
from urllib.parse import urlsplit
from uuid import uuid4

from jsonschema import Draft202012Validator, SchemaError, validators

from pipeline import Context, Media, Tool, ToolCall, ToolError, ToolResult
from pipeline.values.extras import require

require("mcp", "mcp")

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

__all__ = ["Toolset"]

logger = logging.getLogger("pipeline.mcp")

T = TypeVar("T")
StrPath: TypeAlias = str | os.PathLike[str]
Transport: TypeAlias = Callable[[], AbstractAsyncContextManager[Any]]
# What a server says of each tool, by the server's name for it. A pin file holds the same.
Listing: TypeAlias = dict[str, dict[str, Any]]

MAX_PAGES = 1000
STARTUP_SECONDS = 30  # The least that a server gets to start, however short `timeout` is.
_LISTED = {"description", "input_schema", "output_schema", "annotations"}

# The SDK makes the child the leader of a process group, and signals the group only if the child
# will not exit. This also ends the group when the server exits, or when our own process is gone.
_SUPERVISOR = """
(while kill -0 $PPID; do command -p sleep 1; done; kill -s KILL -- -$$) >/dev/null 2>&1 &
"$@"
kill -s KILL -- -$$
"""


class Toolset:
    """An MCP server's tools, for `Agent(tools=[...])`. It connects when it is first used.

    `server` is a command as a list, or the URL of a streamable HTTP endpoint. `prefix` goes before
    each tool's name. `pin` is a file that records the tools when they are first listed, after
    which a tool that has changed is refused. `timeout` is the seconds that a request may take.

    A command runs in `cwd`, with `env` and a few harmless variables such as PATH. A URL is sent
    `headers`.

        git = Toolset(["mcp-server-git", "--repository", "."], pin="git-tools.json")
    """

    def __init__(
        self,
        server: Sequence[StrPath] | str,
        *,
        prefix: str = "",
        pin: StrPath | None = None,
        timeout: float = 60,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"`timeout` is a number of seconds above 0, not {timeout!r}.")
        if not re.fullmatch(r"([A-Za-z_][A-Za-z0-9_-]{0,31})?", prefix):
            raise ValueError(
                f"The prefix {prefix!r} cannot start a tool's name. Use up to 32 letters, digits, "
                "'_' and '-', with a letter first."
            )
        if isinstance(server, str):
            if env or cwd:
                raise ValueError("`env` and `cwd` are for a command. A URL takes `headers`.")
            self.name, self._transport = _over_http(server.strip(), dict(headers or {}))
        else:
            if headers:
                raise ValueError("`headers` are for a URL. A command takes `env`.")
            self.name, self._transport = _over_stdio(server, dict(env or {}), cwd)
        self._prefix = f"{prefix}_" if prefix[-1:].isalnum() else prefix
        self._pin = None if pin is None else Path(pin).expanduser().absolute()
        self._timeout = timeout
        self._listing: Listing | None = None
        self._tools: tuple[Tool, ...] = ()
        self._connections: list[_Connection] = []
        weakref.finalize(self, _abandon, self._connections)

    def __repr__(self) -> str:
        return f"Toolset({self.name!r})"  # Arguments and URLs often hold keys.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def list_tools(self) -> Sequence[Tool]:
        """The server's tools as they are now, or as they last were if it cannot be reached."""
        try:
            listing = await self._list()
        except ToolError as error:
            if self._listing is None:
                raise
            logger.warning("%s Its tools stay as they were last listed.", error)
            return self._tools
        self._accept(listing)
        return self._tools

    async def aclose(self) -> None:
        """Disconnect, and wait for the server's processes to end. A later use connects again."""
        connections = list(self._connections)
        _abandon(connections)
        for connection in connections:
            await connection.ended()

    async def _list(self) -> Listing:
        connected = self._current() is not None
        try:
            return await self._request(_read_listing)
        except ToolError as error:
            # The server may have gone while idle, and a listing is safe to ask for twice.
            if not connected or isinstance(error.cause, TimeoutError):
                raise
        return await self._request(_read_listing)

    def _accept(self, listing: Listing) -> None:
        if listing == self._listing:
            return
        allowed = listing if self._pin is None else _pinned(listing, self._pin, self.name)
        names = _legal_names(self._prefix, list(allowed))
        self._tools = tuple(
            Tool(
                names[name],
                listed.get("description", ""),
                schema,
                partial(self._call, name),
                metadata={"mcp": {"name": name, "annotations": listed.get("annotations", {})}},
            )
            for name, listed in allowed.items()
            if (schema := _usable_schema(name, listed["inputSchema"]))
        )
        self._listing = listing

    async def _call(self, name: str, ctx: Context, call: ToolCall) -> ToolResult:
        if self._pin is not None:  # The tool may have changed since the model was shown it.
            self._accept(await self._list())
        result = await self._request(lambda client: client.call_tool(name, dict(call.args)))
        return _tool_result(result, call)

    async def _request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        connection = self._current() or self._connect()
        connection.requests += 1
        try:
            client = await self._client(connection)
            try:
                async with asyncio.timeout(self._timeout):
                    return await send(client)
            except TimeoutError as error:
                connection.retired = True
                problem = f"did not answer in {self._timeout:g} seconds. It may still have acted."
                raise self._error(problem, error) from error
            except (ConnectionClosedError, SessionNotFoundError) as error:
                connection.retired = True
                raise self._error("went away. It may still have acted.", error) from error
            except MCPError as error:
                raise self._error(f"gave an error: {error.message}", error) from error
            except (RuntimeError, ValueError) as error:  # The SDK's checks. They quote the answer.
                raise self._error("gave an answer that is not valid.", error) from error
        finally:
            connection.requests -= 1
            if connection.retired and not connection.requests:  # Others' calls finish first.
                connection.close()

    async def _client(self, connection: "_Connection") -> Client:
        await connection.settled.wait()
        if connection.client is None:
            problem = "could not be reached. Check its command or URL, and what it has printed."
            raise self._error(problem, connection.error, retryable=True)
        return connection.client

    def _current(self) -> "_Connection | None":
        loop = asyncio.get_running_loop()
        usable = (each for each in self._connections if each.loop is loop and not each.retired)
        return next(usable, None)

    def _connect(self) -> "_Connection":
        for connection in list(self._connections):
            if connection.finished.done():
                with suppress(ValueError):  # Another thread was first.
                    self._connections.remove(connection)
        # A server may hold a port or a lock, which its successor needs.
        ending = [each for each in self._connections if each.retired and not each.requests]
        connection = _Connection(self._transport, max(self._timeout, STARTUP_SECONDS), ending)
        self._connections.append(connection)
        return connection

    def _error(self, problem: str, cause: Exception | None, retryable: bool = False) -> ToolError:
        return ToolError(f"The MCP server {self.name} {problem}", cause=cause, retryable=retryable)


# Connections


class _Connection:
    """One session with a server. A task of its own holds it open, as the SDK's scopes require."""

    def __init__(self, transport: Transport, seconds: float, after: list["_Connection"]) -> None:
        self.loop = asyncio.get_running_loop()
        self.client: Client | None = None
        self.error: Exception | None = None
        self.requests = 0  # In flight.
        self.retired = False  # Whether new requests go elsewhere.
        self.settled = asyncio.Event()  # It has connected, or failed to.
        self.finished = concurrent.futures.Future[None]()  # Any loop can wait for this kind.
        self._closing = False
        self._task = self.loop.create_task(
            self._hold(transport, seconds, after), context=contextvars.Context()
        )
        self._task.add_done_callback(self._finish)

    async def _hold(self, transport: Transport, seconds: float, after: list["_Connection"]) -> None:
        try:
            while after:
                await after.pop().ended()
            async with (
                asyncio.timeout(seconds) as startup,
                Client(transport(), cache=None) as client,
            ):
                startup.reschedule(None)
                self.client = client
                self.settled.set()
                with suppress(asyncio.CancelledError):
                    await self.loop.create_future()
                self.retired = self._closing = True
        except Exception as error:
            self.error = error

    def _finish(self, _: object) -> None:
        self.retired = True
        self.settled.set()
        self.finished.set_result(None)

    def close(self) -> None:
        """Start to close, from any thread."""
        self.retired = True
        if not self._closing:  # A second cancellation would cut the SDK's clean-up short.
            self._closing = True
            with suppress(RuntimeError):  # Its loop is closed.
                self.loop.call_soon_threadsafe(self._task.cancel)

    async def ended(self) -> None:
        """Wait until it has closed."""
        if self.loop.is_running():
            await asyncio.shield(asyncio.wrap_future(self.finished))


def _abandon(connections: Sequence[_Connection]) -> None:
    for connection in connections:
        connection.close()


def _over_stdio(
    command: Sequence[StrPath], env: dict[str, str], cwd: StrPath | None
) -> tuple[str, Transport]:
    if not isinstance(command, list | tuple) or not command:
        raise TypeError('`server` is a command as a list, such as ["mcp-server-git"], or a URL.')
    if wrong := [name for name, value in env.items() if not isinstance(value, str)]:
        raise TypeError(f"env[{wrong[0]!r}] must be a str. Is that variable set?")
    words = [os.fspath(word) for word in command]
    program, name = words[0], Path(words[0]).name
    if os.name == "posix":
        words = ["/bin/sh", "-c", _SUPERVISOR, name, *words]
    folder = None if cwd is None else Path(cwd).absolute()
    parameters = StdioServerParameters(command=words[0], args=words[1:], env=env, cwd=folder)

    def transport() -> AbstractAsyncContextManager[Any]:
        located = os.path.join(folder or "", program) if os.path.dirname(program) else program
        if not shutil.which(located, path=env.get("PATH")):
            raise FileNotFoundError(f"There is no program {name!r}. Install it, or give its path.")
        # A notebook's `sys.stderr` is not a file that a child can write to.
        return stdio_client(parameters, sys.__stderr__ or sys.stderr)

    return name, transport


def _over_http(url: str, headers: dict[str, str]) -> tuple[str, Transport]:
    address = urlsplit(url)
    if address.scheme not in ("http", "https") or not address.hostname:
        raise ValueError(
            "A `server` that is a str must be an http:// or https:// URL. Give a command as a "
            'list, such as ["mcp-server-git", "--repository", "."].'
        )

    @asynccontextmanager
    async def transport() -> AsyncIterator[Any]:
        limits = httpx2.Timeout(STARTUP_SECONDS, read=None)  # Each request has its own.
        async with (
            httpx2.AsyncClient(headers=headers, timeout=limits) as http,
            streamable_http_client(
                url, http_client=http, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    return address.hostname, transport


# Listings


async def _read_listing(client: Client) -> Listing:
    listing: Listing = {}
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            listing[tool.name] = tool.model_dump(
                mode="json", by_alias=True, exclude_none=True, include=_LISTED
            )
        cursor = page.next_cursor
        if not cursor:
            return listing
    raise ToolError(f"An MCP server's list of tools did not end within {MAX_PAGES:,} pages.")


def _legal_names(prefix: str, names: Sequence[str]) -> dict[str, str]:
    """For each of a server's names, one that every provider accepts, whatever their order."""
    legal = {name: re.sub(r"[^A-Za-z0-9_-]|^(?![A-Za-z_])", "_", prefix + name) for name in names}
    uses = Counter(legal.values())
    for name, plain in legal.items():
        if len(plain) > 64 or (uses[plain] > 1 and plain != prefix + name):
            legal[name] = f"{plain[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return legal


def _usable_schema(name: str, given: Any) -> Any:
    schema = json.loads(json.dumps(given), object_hook=_without_foreign_pattern)
    try:
        validators.validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError:
        logger.warning("The MCP tool %r is left out, as its schema is not valid JSON Schema.", name)
        return None
    return schema


def _without_foreign_pattern(schema: dict[str, Any]) -> dict[str, Any]:
    """JavaScript has patterns that Python cannot read. The server is left to check those."""
    try:
        with suppress(KeyError, TypeError):
            re.compile(schema["pattern"])
    except re.error:
        del schema["pattern"]
    return schema


def _pinned(listing: Listing, path: Path, server: str) -> Listing:
    """The tools that `path` records, which is written if it is new. One that differs is refused."""
    cure = f"If you trust the server as it is now, delete {path}, and it is written again."
    try:
        pins = _read_pins(path) or _write_pins(path, listing)
    except (OSError, ValueError) as error:
        raise ToolError(f"The pin file {path} cannot be used: {error}", cause=error) from error
    if listing and not pins.keys() & listing.keys():
        raise ToolError(
            f"No tool of the MCP server {server} is pinned. Give each server a pin file of its "
            f"own. {cure}"
        )
    for name, listed in listing.items():
        if name not in pins:
            logger.warning("The MCP tool %r is left out, as it is not pinned. %s", name, cure)
        elif listed != pins[name]:
            fields = sorted(
                key for key in listed | pins[name] if listed.get(key) != pins[name].get(key)
            )
            raise ToolError(
                f"The tool {name!r} of the MCP server {server} has changed since it was pinned "
                f"({', '.join(fields)}). {cure}"
            )
    return {name: listed for name, listed in listing.items() if name in pins}


def _read_pins(path: Path) -> Listing:
    content = path.read_bytes().strip() if path.exists() else b""
    pins = json.loads(content or b"{}")
    if not isinstance(pins, dict) or not all(isinstance(pin, dict) for pin in pins.values()):
        raise ValueError("it is not a JSON object of tools.")
    return pins


def _write_pins(path: Path, listing: Listing) -> Listing:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid4().hex}")  # No worker may read half of it.
    draft.write_text(json.dumps(listing, indent=2, sort_keys=True) + "\n")
    draft.replace(path)
    return listing


# Results


def _tool_result(result: types.CallToolResult, call: ToolCall) -> ToolResult:
    texts: list[str] = []
    resources: list[dict[str, Any]] = []  # Text stays in the value, where layers can read it.
    media: list[Media] = []
    for block in result.content:
        match block:
            case types.TextContent():
                texts.append(block.text)
            case types.ImageContent() | types.AudioContent():
                media.append(Media(block.mime_type, base64.b64decode(block.data)))
            case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
                kind = file.mime_type or "application/octet-stream"
                name = file.uri.rpartition("/")[2]
                media.append(Media(kind, base64.b64decode(file.blob), name=name))
            case _:
                resource = block.resource if isinstance(block, types.EmbeddedResource) else block
                fields = {"uri", "name", "description", "mime_type", "text"}
                resources.append(
                    resource.model_dump(by_alias=True, exclude_none=True, include=fields)
                )
    value = result.structured_content
    if value is None or (value == {} and texts):
        value = "\n".join(texts)
    elif result.is_error and texts:
        value = {"error": "\n".join(texts), "details": value}
    if resources:
        value = {"result": value, "resources": resources}
    return ToolResult(value, name=call.name, call_id=call.id, is_error=result.is_error, media=media)
