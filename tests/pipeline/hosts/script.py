"""What the conformance suite needs of a host. Each `on_*.py` drives one, through its real API."""

import asyncio
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from pipeline.hosts import traced

OVERLOADED = 503


class Overloaded(Exception):
    status_code = OVERLOADED


class Script:
    """A model's answers, and the text of each request that it got.

    An answer is a piece or a list of them: text, a `ToolCall`, `OVERLOADED`, or a blocking
    function to call at that point.
    """

    def __init__(self, *answers):
        self.answers, self.requests = list(answers), []

    def answer(self, request):
        self.requests.append(str(request))
        answer = self.answers.pop(0)
        return answer if isinstance(answer, list) else [answer]

    def play(self, request):
        for piece in self.answer(request):
            if piece == OVERLOADED:
                raise Overloaded
            if callable(piece):
                piece()
            else:
                yield piece

    async def aplay(self, request):
        pieces = self.play(request)
        while piece := await asyncio.to_thread(next, pieces, None):
            yield piece


class Waiting(NamedTuple):
    """A call that waits for a person, as the host's users are shown it."""

    id: str
    name: str
    args: dict
    reason: str


@dataclass
class Turn:
    """What a caller saw: the reply, its chunks, and everything at all that came out, as text."""

    text: str = ""
    chunks: list = field(default_factory=list)
    shown: str = ""
    pending: list[Waiting] = field(default_factory=list)


class Host:
    """Drives one host through the API that its own users call.

    To add a host, subclass this in `on_<host>.py`, name the class in `table.DRIVERS`, and run
    `python -m tests.pipeline.hosts.table` to write its column in docs/hosts.md.
    """

    column = ""
    # Its cell in each row of `table.ROWS` where that is not a plain "yes". Every cell is tried, and
    # a test that `needs` a row is skipped on a host whose cell starts with "no".
    cells: ClassVar[dict[str, str]] = {}
    cancellable = True
    # Tests that its way of calling cannot express, by name, each with the reason.
    cannot: ClassVar[dict[str, str]] = {}

    def __init__(self, script, hooks, tools=()):
        """An agent with the instructions "Help.", set up as the docs advise, with its stores."""
        raise NotImplementedError

    async def say(self, text, *, user="u1", session="s1", state=None, on_chunk=None):
        """Run a turn, streamed if there is an `on_chunk`. The failure that ends it is raised."""
        raise NotImplementedError

    async def resume(self, decisions, *, user="u1", session="s1", on_chunk=None):
        """Resume a paused turn, given an `Approve`, `Reject` or `Edit` for each `Waiting.id`."""
        raise NotImplementedError

    async def traced(self, text):
        """Run a turn, and give its `Trace`."""
        with traced() as recording:
            await self.say(text)
        return recording.trace
