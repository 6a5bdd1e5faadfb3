"""One lock per session, shared by every event loop and thread of a process."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future

from pipeline.values.failures import Conflict
from pipeline.values.storage import SessionKey

SESSION_WAIT = 60.0  # Seconds.


def conflict(waited: float) -> Conflict:
    """The failure of a run that waited too long for its session."""
    return Conflict(
        f"Another run has kept this session for over {waited:g} s. Try again once it has ended, "
        "and close any stream that you have stopped reading."
    )


class SessionLocks:
    """First come, first served. A session takes memory only while it is held."""

    def __init__(self, wait: float = SESSION_WAIT) -> None:
        if not (isinstance(wait, int | float) and wait >= 0):
            raise ValueError("`wait` is a number of seconds, 0 or more.")
        self._wait = wait
        self._guard = threading.Lock()
        self._queues: dict[SessionKey, deque[Future[None]] | None] = {}

    def try_acquire(self, key: SessionKey) -> bool:
        """Take the session, if nobody has it."""
        with self._guard:
            free = key not in self._queues
            self._queues.setdefault(key, None)
            return free

    async def acquire(self, key: SessionKey) -> None:
        """Wait for the session, or raise `Conflict`."""
        with self._guard:
            if key not in self._queues:
                self._queues[key] = None
                return
            turn: Future[None] = Future()
            queue = self._queues[key] = self._queues[key] or deque()
            queue.append(turn)
        try:
            async with asyncio.timeout(self._wait):
                await asyncio.wrap_future(turn)
        except BaseException as error:
            if not turn.cancel():  # It was handed to us just as we gave up.
                self.release(key)
            if isinstance(error, TimeoutError):
                raise conflict(self._wait) from None
            raise

    def release(self, key: SessionKey) -> None:
        """Hand the session to whoever has waited longest."""
        with self._guard:
            queue = self._queues[key]
            while queue:
                if (turn := queue.popleft()).set_running_or_notify_cancel():
                    turn.set_result(None)
                    return
            del self._queues[key]
