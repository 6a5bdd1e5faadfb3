"""What is kept for a session, beside its messages and state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from attrs import field, frozen

from pipeline.values.frozen import EMPTY, freeze_mapping


class SessionKey(NamedTuple):
    """Which session, of which user, in which app."""

    app: str
    user_id: str
    session_id: str


@frozen
class Artifact:
    """One version of a named file. Versions count from 0."""

    name: str
    data: str | bytes = field(repr=False)
    mime_type: str
    metadata: Mapping[str, Any] = field(default=EMPTY, converter=freeze_mapping)
    version: int = 0


@frozen
class Memory:
    """A message from another of the user's sessions. A higher `score` is a better match."""

    text: str
    role: str
    session_id: str
    score: float
