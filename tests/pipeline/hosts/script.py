"""What the conformance suite needs of a host. Each `on_*.py` drives one, through its real API."""

import asyncio
from dataclasses import dataclass, field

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


@dataclass
class Turn:
    """What a caller saw: the reply, its chunks, and everything at all that came out, as text."""

    text: str = ""
    chunks: list = field(default_factory=list)
    shown: str = ""


class Host:
    """`say` runs a turn in the user's session, and raises the failure that ends it, if any."""

    column = ""  # In the table of docs/hosts.md.
    cancellable = True

    def __init__(self, script, hooks, tools=()):
        raise NotImplementedError

    async def say(self, text, *, user="u1", session="s1", state=None, on_chunk=None):
        """With `on_chunk`, the turn is streamed."""
        raise NotImplementedError
