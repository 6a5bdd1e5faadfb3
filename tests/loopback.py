"""A keep-alive HTTP server on loopback that gives scripted replies, for real SDKs to call.

with Loopback(Reply({"a": 1}), Reply(events=[{"b": 2}])) as server:
    ...  # Point a client at `server.url`, then look at `server.requests`.
"""

import json
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

HANG = object()  # As an event: send nothing more until the client hangs up.
DROP = object()  # As an event: close the connection in mid-stream.


@dataclass
class Reply:
    """A `body` or a stream of `events`. Bytes go out as they are, and anything else as JSON."""

    body: Any = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    events: list | None = None


class Request(NamedTuple):
    path: str
    headers: Any
    body: Any
    port: int  # The client's, which tells connections apart.


def recorded(path):
    """The reply in a file of `../shared/recordings`."""
    data = json.loads(path.read_text())
    return Reply(events=data["body"]) if data["stream"] else Reply(data["body"], data["status"])


class Loopback(ThreadingHTTPServer):
    """Gives its replies in turn, and repeats the last. One may be a function of the `Request`."""

    request_queue_size = 128

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.requests = list(replies), []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.hung_up = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def serve_while_alive(self, owner):
        """A finalizer would not do: it may run on the very thread that it has to wait for."""
        alive, self.timeout = weakref.ref(owner), 0.05

        def serve():
            while alive() is not None:
                self.handle_request()
            self.server_close()

        threading.Thread(target=serve, daemon=True).start()
        return owner


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()
        self.server.hung_up.set()

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append(
            request := Request(self.path, self.headers, body, self.client_address[1])
        )
        reply = server.replies[min(len(server.requests), len(server.replies)) - 1]
        reply = reply(request) if callable(reply) else reply
        kind = "application/json" if reply.events is None else "text/event-stream"
        self.send_response(reply.status)
        for header in {
            "content-type": kind,
            "transfer-encoding": "chunked",
            **reply.headers,
        }.items():
            self.send_header(*header)
        self.end_headers()
        framing = b"%s" if reply.events is None else b"data: %s\n\n"
        for item in [reply.body] if reply.events is None else reply.events:
            if item is HANG:
                self.rfile.read(1)
            if item is HANG or item is DROP:
                self.close_connection = True
                return
            data = item if isinstance(item, bytes) else framing % json.dumps(item).encode()
            if reply.events and isinstance(item, dict) and "type" in item:
                data = b"event: %s\n%s" % (item["type"].encode(), data)
            if data:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
