"""What a store keeps about a user, as JSON data that a person can be given."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from pipeline import codec
from pipeline.stores.base import Step, Stored, Transfer
from pipeline.values.frozen import thaw
from pipeline.values.messages import Message
from pipeline.values.storage import Artifact


def belongings(state: Mapping[str, Any], artifacts: Iterable[Artifact]) -> dict[str, Any]:
    """The state and the artifacts of a user, or of one session."""
    ordered = sorted(artifacts, key=lambda artifact: (artifact.name, artifact.version))
    return {"state": thaw(state), "artifacts": [*map(_artifact, ordered)]}


def session(id: str, used_at: float, stored: Stored, files: Iterable[Artifact]) -> dict[str, Any]:
    """One session, of which `stored.state` has only the session's own keys."""
    pause = stored.pause
    return {
        "session_id": id,
        "last_used": datetime.fromtimestamp(used_at, UTC).isoformat(),
        "messages": _messages(stored.messages),
        **belongings(stored.state, files),
        "refused": [
            {"position": turn.position, "messages": _messages(turn.messages)}
            for turn in stored.refused
        ],
        "unfinished": [*map(_step, stored.journal)],
        "pause": pause
        and {
            "message": codec.encode(pause.message),
            "pending": [
                {
                    "id": pending.id,
                    "reason": pending.reason,
                    "call": pending.call and codec.encode(pending.call),
                }
                for pending in pause.waiting.values()
            ],
            "saved": thaw(pause.saved),
        },
    }


def _messages(messages: Iterable[Message]) -> list[Any]:
    return [*map(codec.encode, messages)]


def _step(step: Step) -> Any:
    if isinstance(step.value, Transfer):
        target, messages = step.value
        return {"type": "transfer", "target": target, "messages": _messages(messages or ())}
    return codec.encode(step.value)


def _artifact(artifact: Artifact) -> dict[str, Any]:
    data = artifact.data
    return {
        "name": artifact.name,
        "version": artifact.version,
        "mime_type": artifact.mime_type,
        "metadata": thaw(artifact.metadata),
        **({"text": data} if isinstance(data, str) else {"base64": b64encode(data).decode()}),
    }
