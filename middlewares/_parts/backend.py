"""Where layers keep things outside the run: Redis, any other blocking back end, and stand-ins.

A blocking client belongs to no event loop, so one layer can serve several and needs no closing.
"""

import asyncio
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice
from time import monotonic
from typing import Any, Generic, Protocol, TypeAlias, TypeVar
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from pipeline import Context, StoreError, require

logger = logging.getLogger("middlewares.store")

T = TypeVar("T")
Command: TypeAlias = tuple[Any, ...]

PREFIX = "hookstack"
TIMEOUT = 2.0  # Seconds for one answer, unless a Redis URL has a `socket_timeout`.
PATIENCE = 2.5  # A call waits this many timeouts at most: for the batch before, and for its own.
SLOW = 0.4  # Seconds.
REST = 5.0  # After a slow failure, calls fail at once for this many seconds, so none pile up.


class Connection(Protocol):
    """It connects on first use, and serves one thread at a time."""

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """Each command's answer, or the exception that it met."""

    def close(self) -> None: ...


C = TypeVar("C", bound=Connection)


class Backend(Generic[C]):
    """Sends commands from a thread of its own, so that a slow back end holds up no other.

    All the commands that are waiting go as one batch. A crowd therefore needs one connection, and
    waits no longer than one call does. `name` has no secret.
    """

    def __init__(
        self, name: str, connect: Callable[[], C], consequence: str, timeout: float = TIMEOUT
    ) -> None:
        self.name, self._connect, self._consequence = name, connect, consequence
        self._patience = PATIENCE * timeout
        self._lanes: dict[int, _Lane] = {}  # By process, as a forked child needs its own.
        self._failure = ""
        self._next_try = self._next_warning = 0.0

    async def run(self, *commands: Command) -> list[Any]:
        """The answers to the commands, or a `StoreError`, which has been logged."""
        lane = self._lanes.get(os.getpid()) or self._lanes.setdefault(
            os.getpid(), _Lane(self._connect())
        )
        job: Future[list[Any] | StoreError] = Future()
        lane.waiting[job] = commands
        lane.thread.submit(self._send_waiting, lane)
        try:
            await asyncio.wait([asyncio.wrap_future(job)], timeout=self._patience)
        finally:
            lane.waiting.pop(job, None)
        answers = job.result() if job.done() else self._failed(TimeoutError(), self._patience)
        if isinstance(answers, StoreError):
            raise answers
        return answers

    async def upkeep(self, work: Callable[[C], T]) -> T:
        """Do a long job on a connection of its own, beside the live traffic."""

        def run() -> T:
            with closing(self._connect()) as connection:
                return work(connection)

        try:
            return await asyncio.to_thread(run)
        except Exception as error:
            raise StoreError(self._wording(error), cause=error) from error

    def _send_waiting(self, lane: "_Lane") -> None:
        batch = {job: own for job in list(lane.waiting) if (own := lane.waiting.pop(job, None))}
        if not batch:
            return
        started = monotonic()
        if started < self._next_try:
            for job in batch:
                job.set_result(StoreError(self._failure))
            return
        commands = [command for own in batch.values() for command in own]
        try:
            answers = lane.connection.send(commands)
        except Exception as error:
            answers = [error] * len(commands)
        seconds, remaining = monotonic() - started, iter(answers)
        if not any(isinstance(answer, Exception) for answer in answers):
            self._worked(seconds)
        for job, own in batch.items():
            share = list(islice(remaining, len(own)))
            errors = [answer for answer in share if isinstance(answer, Exception)]
            job.set_result(self._failed(errors[0], seconds) if errors else share)

    def _worked(self, seconds: float) -> None:
        self._failure = ""
        if seconds > SLOW and monotonic() > self._next_warning:
            self._next_warning = monotonic() + 60
            logger.warning("%s is slow: it took %.1f s, and calls wait for it.", self.name, seconds)

    def _failed(self, error: Exception, seconds: float) -> StoreError:
        if not self._failure:
            logger.warning("%s Until it works again, %s.", self._wording(error), self._consequence)
        self._failure = self._wording(error)
        if seconds > SLOW:
            self._next_try = monotonic() + REST
        return StoreError(self._wording(error), cause=error)

    def _wording(self, error: Exception) -> str:
        return f"{self.name} failed with {type(error).__name__}."


class _Lane:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.thread = ThreadPoolExecutor(1, "hookstack-store")
        self.waiting: dict[Future[Any], Sequence[Command]] = {}


def checked(answers: list[Any]) -> list[Any]:
    """The answers of a `send`, none of which may be an exception."""
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers


class Redis:
    """A connection to one server, or to the cluster that the server turns out to be part of."""

    def __init__(self, url: str) -> None:
        self._redis = require("redis", "redis")
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self._url, self._client = url, None
        self._options = {
            "socket_timeout": TIMEOUT,
            "socket_connect_timeout": TIMEOUT,
            "retry": Retry(NoBackoff(), 0),  # A command sent twice would count twice.
            "protocol": 2,  # Its greeting takes fewer round trips.
        }
        self.server = self._redis.Redis.from_url(url, **self._options)

    @property
    def client(self) -> Any:
        """redis-py's client of the right kind."""
        if self._client is None:
            try:
                self.server.execute_command("CLUSTER", "INFO")
            except self._redis.ResponseError:
                self._client = self.server
            else:
                self.close()
                self._client = self._redis.RedisCluster.from_url(self._url, **self._options)
        return self._client

    def send(self, commands: Sequence[Command]) -> list[Any]:
        answers = self._pipelined(commands)
        demoted = self._redis.ReadOnlyError
        refused = [at for at, answer in enumerate(answers) if isinstance(answer, demoted)]
        if refused:  # They did nothing. After a failover, the address leads to the new primary.
            self.close()
            for at, answer in zip(refused, self._pipelined([commands[at] for at in refused])):  # noqa: B905
                answers[at] = answer
        return answers

    def _pipelined(self, commands: Sequence[Command]) -> list[Any]:
        batch = self.client.pipeline(transaction=False)
        for command in commands:
            batch.execute_command(*command)
        return list(batch.execute(raise_on_error=False))

    def pages(self, pattern: str) -> Iterator[list[bytes]]:
        """The keys that match, on every node, a thousand at a time."""
        keys = self.client.scan_iter(match=pattern, count=1000)
        return iter(lambda: list(islice(keys, 1000)), [])

    def close(self) -> None:
        client, self._client = self._client, None
        self.server.connection_pool.disconnect()
        if client is not None and client is not self.server:
            client.close()


def redis_at(url: object, consequence: str) -> Backend[Redis]:
    """The back end at this URL. `consequence` is what the log says follows from an outage."""
    if not isinstance(url, str) or not is_redis(url):
        raise ValueError("`store` must be a redis:// or rediss:// URL.")
    with suppress(ValueError, TypeError):  # Its message may quote part of the password.
        parts = urlsplit(url.strip())
        # redis-py takes a path that is no number for database 0.
        if re.fullmatch(r"(/\d+)?/?", parts.path) and "@" not in parts.query + parts.fragment:
            # This connects to nothing, but checks the options.
            trial = Redis(parts.geturl()).server.connection_pool.make_connection()
            name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            timeout = trial.socket_timeout or TIMEOUT
            return Backend(name, lambda: Redis(parts.geturl()), consequence, timeout)
    raise ValueError(
        "`store` must look like redis://:password@host:6379/0, with a number for the database and "
        "only redis-py's options. Percent-encode any / ? # or @ in the password."
    )


def is_redis(url: str) -> bool:
    """Whether this is the URL of a Redis."""
    return url.strip().lower().startswith(("redis://", "rediss://"))


class StandIns(Generic[T]):
    """What a layer counts in during a rehearsal: one for each trial, for as long as that lasts."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_trial: WeakKeyDictionary[object, T] = WeakKeyDictionary()

    def of(self, ctx: Context) -> T:
        """The stand-in for this rehearsal."""
        trial = self if ctx.trial is None else ctx.trial
        return self._by_trial.get(trial) or self._by_trial.setdefault(trial, self._make())

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._by_trial.values()))


def caller(ctx: Context) -> str | tuple[str, str]:
    """Whose call this is: the user's or, with none, the session's."""
    return ctx.user_id or ("session", ctx.session_id)
