"""Redis, and any other back end with a blocking client.

Such a client belongs to no event loop, so one layer can serve several and needs no closing.
"""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from pipeline import StoreError

if TYPE_CHECKING:
    from redis import Redis

logger = logging.getLogger("middlewares.store")

T = TypeVar("T")
PREFIX = "hookstack"
REDIS_TIMEOUT = 2.0  # Seconds, unless the URL has a `socket_timeout`.
THREADS = 16
# After a failure that took over SLOW seconds, calls fail at once for REST, so none pile up.
SLOW, REST = 0.5, 5.0


class Backend:
    """Runs a client's calls off the event loop, and logs each outage once. `name` has no secret."""

    def __init__(self, name: str, errors: tuple[type[Exception], ...], consequence: str) -> None:
        self.name, self._errors, self._consequence = name, errors, consequence
        self._failure = ""
        self._next_try = 0.0

    async def run(self, fn: Callable[..., T], *args: Any) -> T:
        """`fn(*args)`, or a `StoreError`."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_threads(os.getpid()), self._run, fn, args)

    def _run(self, fn: Callable[..., T], args: tuple[Any, ...]) -> T:
        if (started := monotonic()) < self._next_try:
            raise StoreError(self._failure)
        try:
            value = fn(*args)
        except self._errors as error:
            was_up = not self._failure
            self._failure = f"{self.name} failed with {type(error).__name__}."
            if was_up:
                logger.warning("%s Until it works again, %s.", self._failure, self._consequence)
            if monotonic() - started > SLOW:
                self._next_try = monotonic() + REST
            raise StoreError(self._failure, cause=error) from error
        self._failure = ""
        return value


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "hookstack-store")  # A forked child needs its own.


def redis_at(url: object, consequence: str) -> tuple["Redis", Backend]:
    """A client, which connects on first use, and the back end to run its calls on."""
    if not isinstance(url, str) or not url.lower().startswith(("redis://", "rediss://")):
        raise ValueError("`store` must be a redis:// or rediss:// URL.")
    try:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry
    except ImportError:
        raise ImportError("A redis:// store needs `pip install 'hookstack[redis]'`.") from None
    try:
        parts = urlsplit(url)
        if "@" in parts.path + parts.query + parts.fragment:
            raise ValueError
        client = redis.Redis.from_url(
            parts.geturl(),
            socket_timeout=REDIS_TIMEOUT,
            socket_connect_timeout=REDIS_TIMEOUT,
            retry=Retry(NoBackoff(), 0),  # A command sent twice would count twice.
        )
        client.connection_pool.make_connection()  # Connects to nothing, but checks the options.
    except (ValueError, TypeError):  # Its message may quote part of the password.
        raise ValueError(
            "`store` must look like redis://:password@host:6379/0, with only redis-py's options. "
            "Percent-encode any / ? # or @ in the password."
        ) from None
    name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return client, Backend(name, (redis.RedisError, OSError), consequence)
