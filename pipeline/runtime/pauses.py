"""What a run remembers of the calls that paused: what was asked, decided, and already answered."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from attrs import asdict, define, evolve

from pipeline import codec
from pipeline.core.site import FinalCall, Site
from pipeline.values import clock
from pipeline.values.failures import Blocked, Denied, HookError, InvalidInput
from pipeline.values.frozen import EMPTY, freeze, thaw
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import (
    Approve,
    Decided,
    Decision,
    Edit,
    Path,
    Paused,
    Pending,
    Provide,
    Reject,
)
from pipeline.values.payloads import ModelRequest, ModelResponse

Decisions = Mapping[str, Decision | Provide]
_LAPSED = Reject("The request for a decision has expired.")
_DECISIONS: dict[str, Any] = {"approve": Approve, "reject": Reject, "edit": Edit}


@define
class PausedCall:
    """It has a `pending` until that is decided. Its stored form is made by `as_json`."""

    agent_name: str
    pending: Pending | None = None
    decisions: tuple[Decided, ...] = ()
    asked: str = ""  # A digest of the tool call as the model made it. "" stands for any.
    args: Mapping[str, Any] = EMPTY  # Those that were left to their defaults, which must not move.
    held: tuple[str, Message | ToolResult] | None = None
    call_id: str = ""  # Only in place of the one that the call's path would give.

    def as_json(self) -> dict[str, Any]:
        """All of it, as plain data."""
        pending = self.pending and asdict(self.pending, recurse=False)
        return {
            "agent_name": self.agent_name,
            "pending": pending and {**pending, "call": _encoded(pending["call"])},
            "decisions": [
                {
                    "type": type(decided.decision).__name__.lower(),
                    "fields": thaw(asdict(decided.decision, recurse=False)),
                    "call": _encoded(decided.call),
                    "reason": decided.reason,
                }
                for decided in self.decisions
            ],
            "asked": self.asked,
            "args": thaw(self.args),
            "held": self.held and [self.held[0], codec.encode(self.held[1])],
            "call_id": self.call_id,
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "PausedCall":
        """The call that `as_json` was made from."""
        pending, held = data["pending"], data["held"]
        return PausedCall(
            data["agent_name"],
            pending and Pending(**{**pending, "call": _decoded(pending["call"])}),
            tuple(
                Decided(_DECISIONS[it["type"]](**it["fields"]), _decoded(it["call"]), it["reason"])
                for it in data["decisions"]
            ),
            data["asked"],
            freeze(data["args"]),
            held and (held[0], codec.decode(held[1])),
            data["call_id"],
        )


def _encoded(call: ToolCall | None) -> Any:
    return call and codec.encode(call)


def _decoded(data: Any) -> Any:
    return data and codec.decode(data)


def digest(asked: ModelRequest | ToolCall) -> str:
    """What an answer or a decision is recognised by. It is stored, so it must not change."""
    from hashlib import sha256

    if isinstance(asked, ToolCall):
        said = [asked.name, asked.args]
    else:
        said = [asked.instructions, *map(codec.encode, asked.messages)]
    return sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()


def decide(calls: Mapping[Path, PausedCall], decisions: Decisions) -> dict[str, str]:
    """Bind each decision to its call, and give the credentials that were provided."""
    waiting = {call.pending.id: call for call in calls.values() if call.pending}
    for id in decisions.keys() - waiting.keys():
        raise InvalidInput(
            f"{id!r} is not pending: it is unknown, or was decided already. Nothing was "
            f"changed. The pending ids are {', '.join(waiting) or 'none'}."
        )
    provided = {}
    for id, call in waiting.items():
        pending = call.pending
        assert pending is not None
        decision = decisions.get(id)
        if id in decisions:
            _check(decision, pending)
        if pending.expires_at is not None and pending.expires_at <= clock.now():
            decision = _LAPSED
        if isinstance(decision, Provide):
            provided[pending.credential or ""] = decision.secret
        elif decision is not None:
            call.decisions += (_decided(decision, pending, call.decisions),)
        call.pending = None if decision else pending
    return provided


def _check(decision: object, pending: Pending) -> None:
    fitting: tuple[type, ...] = (Approve, Reject, Edit) if pending.call else (Approve, Reject)
    if pending.kind == "credential":
        fitting = (Provide, Reject)
    if not isinstance(decision, fitting):
        options = " or ".join(f"{kind.__name__}(...)" for kind in fitting)
        raise InvalidInput(f"{pending.id} takes {options}, not {type(decision).__name__}.")


def _decided(decision: Decision, pending: Pending, earlier: tuple[Decided, ...]) -> Decided:
    call = pending.call
    if isinstance(decision, Edit) and call:
        call = evolve(call, args=decision.args)
    elif isinstance(decision, Approve) and earlier and isinstance(earlier[-1].decision, Edit):
        # What was shown this time came of that edit, so the edit must be made again.
        decision = evolve(earlier[-1].decision, by=decision.by)
    return Decided(decision, call, pending.reason)


def suspended(
    site: Site, paused: Paused, asked: ToolCall | None, final: FinalCall | None
) -> PausedCall:
    """What to remember of a call that has just paused."""
    key, reason = site.run.key, paused.message
    if site.outer and paused.call is None:  # A person who is shown a call sees all of it anyway.
        reason = site.outer.redacted(ToolResult(reason)).text
    pending = Pending(
        os.urandom(12).hex(),  # Whoever has it can resume the run, so it must not be guessed.
        paused.call or (final.call if final else None),
        reason,
        paused.credential,
        site.agent_name,
        key.user_id,
        key.session_id,
        None if paused.expires is None else clock.now() + paused.expires,
    )
    held = site.held
    if site.answered and isinstance(
        answer := site.answered[1].unwrap(), ModelResponse | ToolResult
    ):
        content = answer.message if isinstance(answer, ModelResponse) else answer
        held = digest(site.answered[0]), site.redacted(content)
    return PausedCall(
        site.agent_name,
        pending,
        tuple(site.decisions),
        digest(asked) if asked else "",
        _defaults(final) if final else EMPTY,
        held,
        site.call_id,
    )


def _defaults(final: FinalCall) -> Mapping[str, Any]:
    return {key: value for key, value in final.call.args.items() if final.given.get(key) is None}


def held_answer(site: Site, asked: ModelRequest | ToolCall) -> Any:
    """The answer that a layer paused on. It is given once, and only to the same question."""
    if site.held is None or site.answered or site.held[0] not in ("", digest(asked)):
        return None
    return site.held[1]


def rejection(site: Site) -> HookError | None:
    """What comes of a call that a person rejected, whatever its layers go on to do."""
    if not site.decisions or not isinstance(decision := site.decisions[-1].decision, Reject):
        return None
    reason = site.redacted(ToolResult(decision.reason)).text
    if site.point not in ("tool", "handoff"):
        return Blocked(f"A person declined this request. {reason}".strip())
    ran = "The call ran, but a person withheld its result."
    return Denied(f"{ran if site.held else 'A person declined this call.'} {reason}".strip())


def noting_edit(result: ToolResult, site: Site) -> ToolResult:
    """The result, with a note for the model if a person changed the call."""
    edit = site.decisions[-1].decision
    if not isinstance(edit, Edit) or result.final:  # No model reads a final result first.
        return result
    note = "A person changed the arguments of this call."
    args = site.redacted(ToolResult(edit.args)).value
    return evolve(result, value={"note": note, "arguments": args, "result": result.value})


def all_paused(pauses: Iterable[Paused]) -> Paused:
    """The pauses of parallel calls, as one."""
    first, *rest = pauses
    return first.replace(pending=tuple(it for each in (first, *rest) for it in each.pending))
