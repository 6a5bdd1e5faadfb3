"""Plainer forms of a request, for a server that has refused it.

Servers that speak one API differ in what they take, and say so only by refusing. A refusal that a
stored message causes would also come back on every later turn of its session.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from attrs import evolve, frozen

from pipeline.formats.history import IMAGES, Json, kind_of, without_media, without_provider_data
from pipeline.formats.schemas import prompted
from pipeline.values.failures import HookError, ModelError
from pipeline.values.messages import Media, Message
from pipeline.values.payloads import ModelRequest

T = TypeVar("T")

_BAD_REQUEST = {400, 413, 415, 422}
# An expired file can be a 403, and a model that has no eyes a 404 or a 500.
_MAYBE_BAD_REQUEST = {*_BAD_REQUEST, 403, 404, 500}


def _same(value: T) -> T:
    return value


@frozen(eq=False)
class Concession:
    """An edit of a request or of its JSON, and a pattern for the refusals that call for it.

    One that is about `stored` messages is tried on any bad request, and holds for that call. Any
    other is about the server, so the model remembers it.
    """

    how: str
    cue: str
    request: Callable[[ModelRequest], ModelRequest] = _same
    body: Callable[[Json], Json] = _same
    stored: bool = False


def called_for(failure: HookError, concessions: Sequence[Concession]) -> Iterator[Concession]:
    """Those that may cure a failure, the likeliest first."""
    status = failure.status if isinstance(failure, ModelError) else None
    if status in _MAYBE_BAD_REQUEST:
        for concession in concessions:
            if re.search(concession.cue, failure.message, re.IGNORECASE):
                yield concession
    if status in _BAD_REQUEST:
        yield from (concession for concession in concessions if concession.stored)


def leaving_out(field: str) -> Concession:
    """Go without a field that we add unasked."""

    def edit(body: Json) -> Json:
        return {name: value for name, value in body.items() if name != field}

    return Concession(f"without `{field}`", field, body=edit)


def _editing(
    edit: Callable[[Message], Message], *, this_turn: bool
) -> Callable[[ModelRequest], ModelRequest]:
    """Edits the earlier turns, and maybe this one. What the user has just sent always stays: a
    refusal of that is theirs to see, or a fallback's to take up."""

    def edited(request: ModelRequest) -> ModelRequest:
        messages = request.messages
        asked = max(
            (at for at, message in enumerate(messages) if message.role == "user"), default=0
        )
        since = map(edit if this_turn else _same, messages[asked + 1 :])
        earlier = map(edit, messages[:asked])
        return evolve(request, messages=[*earlier, *messages[asked : asked + 1], *since])

    return edited


def _is_unusual(media: Media) -> bool:
    return bool(media.uri) or kind_of(media) not in IMAGES


_REASONING = r"signature|thinking|reasoning|encrypted|item with id|citation"
_MEDIA = r"image|audio|video|file|pdf|document|mime|media|modal|download|message format"
_without_unusual = partial(without_media, unfit=_is_unusual)
_without_any = partial(without_media, unfit=lambda media: True)

COMMON = (
    Concession(
        "with the output's schema in the instructions",
        r"schema|response.(format|mime)|output.(config|format)|text\.format|structured|grammar",
        prompted,
    ),
    Concession(
        "without the reasoning and other provider data of earlier turns",
        _REASONING,
        _editing(without_provider_data, this_turn=False),
        stored=True,
    ),
    Concession(
        "without any stored reasoning or other provider data",
        _REASONING,
        _editing(without_provider_data, this_turn=True),
        stored=True,
    ),
    Concession(
        "without earlier turns' files and links",
        _MEDIA,
        _editing(_without_unusual, this_turn=False),
        stored=True,
    ),
    Concession(
        "without earlier turns' attachments",
        _MEDIA,
        _editing(_without_any, this_turn=False),
        stored=True,
    ),
    Concession(
        "without the attachments of tools",
        _MEDIA,
        _editing(_without_any, this_turn=True),
        stored=True,
    ),
)
