"""Reads a pause that 0.1.0 wrote. It kept in its journal and its state what is now in `saved`."""

import json
from typing import Any

from pipeline.runtime.pauses import PausedCall
from pipeline.stores.base import Pause, Stored
from pipeline.values.effects import TURN
from pipeline.values.frozen import thaw
from pipeline.values.messages import Message, ToolResult
from pipeline.values.pauses import Approve, Decided, Path

_LOOP_ENDED, _GIVEN_UP, _HELD, _TEMP_OUTPUT = range(2**30 + 2, 2**30 + 6)


def saved_of(stored: Stored, pause: Pause) -> Any:
    """The pause's `saved`, as this release would have written it."""
    if pause.saved:
        return pause.saved
    steps = {step.path: step.value for step in stored.journal}
    prefix = f"{TURN}{pause.invocation_id}:"
    state = {key: thaw(value) for key, value in stored.state.items() if key.startswith(prefix)}
    paths = dict.fromkeys([*pause.waiting, *pause.verdicts])
    calls = [[path, _call(path, pause, steps, state, prefix).as_json()] for path in paths]
    outputs = [value for path, value in steps.items() if path[-1] == _TEMP_OUTPUT]
    return {
        "run": {"id": pause.invocation_id, "state": state, "calls": calls},
        "temp_outputs": {it.name: it.value for it in outputs if isinstance(it, ToolResult)},
        "loops_ended": [path[:-1] for path in steps if path[-1] == _LOOP_ENDED],
        "given_up": [path[:-1] for path in steps if path[-1] == _GIVEN_UP],
    }


def _call(
    path: Path, pause: Pause, steps: dict[Path, Any], state: dict[str, Any], prefix: str
) -> PausedCall:
    pending, verdict, held = (
        pause.waiting.get(path),
        pause.verdicts.get(path),
        steps.get((*path, _HELD)),
    )
    agent_name = pending.agent_name if pending else ""
    message = steps.get(path[:-1])
    calls = message.tool_calls if isinstance(message, Message) else ()
    call_id = calls[int(path[-1])].id if calls else ""

    # `approval` kept the reason that it last gave, and a digest of what each earlier one allowed.
    asked = state.get(f"{prefix}approval:{_digest(agent_name, call_id)}")
    last_reason, allowed = asked or (pending.reason if pending else None, {})
    shown = (pending or verdict or None) and (pending.call if pending else verdict and verdict.call)
    decisions = [
        Decided(Approve(), shown, reason)
        for reason, digest in allowed.items()
        if shown and verdict and digest == _digest(shown.name, shown.args)
    ]
    if verdict:  # With something pending, it answered an earlier question than that.
        decisions.append(Decided(verdict.decision, verdict.call, "" if pending else last_reason))
    return PausedCall(
        agent_name, pending, tuple(decisions), held=held and ("", held), call_id=call_id
    )


def _digest(*values: object) -> str:
    from hashlib import sha256

    text = json.dumps(values, ensure_ascii=False, sort_keys=True)
    return sha256(text.encode("utf-8", "surrogatepass")).hexdigest()
