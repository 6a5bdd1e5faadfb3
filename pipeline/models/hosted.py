"""What the models behind an HTTP API share: a client for each event loop, and their failures."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from math import isfinite
from textwrap import shorten
from time import time
from typing import Generic, TypeVar

from pipeline.values.failures import ModelError

T = TypeVar("T")

_PASSING = {408, 409, 429, 499}
_TRANSPORTS = {"httpx", "httpx2", "aiohttp"}


class PerLoop(Generic[T]):
    """A client for each event loop, as connections belong to the loop that opened them.

    `connect` yields one and then closes it. A loop resumes such generators as it shuts down.
    """

    def __init__(self, connect: Callable[[], AsyncIterator[T]]) -> None:
        self._connect = connect
        self._open: dict[asyncio.AbstractEventLoop, tuple[T, object]] = {}

    async def get(self) -> T:
        """The running loop's client."""
        if (loop := asyncio.get_running_loop()) not in self._open:
            for closed in [it for it in list(self._open) if it.is_closed()]:
                self._open.pop(closed, None)
            holder = self._connect()
            self._open[loop] = await anext(holder), holder
        return self._open[loop][0]


def checked_key(key: str | None) -> str | None:
    """The key without the white space that it was pasted with."""
    if key is None:
        return None
    if not (isinstance(key, str) and key.isascii() and key.strip().isprintable()):
        raise ValueError("The API key must be a str of printable ASCII. Copy it again.")
    return key.strip() or None


def checked_url(url: str | None) -> str | None:
    """The URL, if it is one."""
    if url and not str(url).strip().lower().startswith(("http://", "https://")):
        raise ValueError("`base_url` must start with http:// or https://.")
    return str(url).strip() if url else None


# These failures have no `cause`: an SDK's exception holds the request, and may print the key.


def refused(status: object, detail: object, key: str | None, wait: float | None) -> ModelError:
    """The failure for an error that the provider reported. In a stream it may lack a status."""
    code = status if isinstance(status, int) else None
    text = str(detail or "It gave no reason.")
    if code == 401:  # Its message quotes a part of the key.
        text = "Check the API key."
    elif key and len(key) > 4:
        text = text.replace(key, "[API key]")
    return ModelError(
        f"The model's provider answered {code or 'with an error'}: {shorten(text[:2000], 500)}",
        status=code,
        retryable=code is None or code in _PASSING or (code >= 500 and code != 501),
        retry_after=wait,
    )


def unreadable(error: BaseException) -> ModelError:
    """The failure for a call that got no answer, or one that could not be parsed."""
    kind = type(error)
    if isinstance(error, OSError) or kind.__module__.partition(".")[0] in _TRANSPORTS:
        message = "The connection to the model failed ({}). Check the network and `base_url`."
    else:
        message = "The model's answer was malformed ({}). If that lasts, check `base_url`."
    return ModelError(message.format(kind.__name__), retryable=True)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """How long a response's headers ask us to wait."""
    if (milliseconds := seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(parsedate_to_datetime(value).timestamp() - time(), 0)
    return seconds(value)


def seconds(text: str) -> float | None:
    """A wait written as "34.4" or "34.4s"."""
    with suppress(ValueError):
        if isfinite(number := float(text.removesuffix("s"))):
            return max(number, 0)
    return None
