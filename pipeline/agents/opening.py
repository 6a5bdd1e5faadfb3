"""Readies a turn: from a new message, or from a pause and the decisions on it."""

from collections.abc import Mapping, Sequence

from attrs import evolve

from pipeline.agents.journal import TEMP_OUTPUT, Journal, transcript
from pipeline.agents.turn import Turn
from pipeline.values.effects import Set
from pipeline.values.failures import InvalidInput, LimitExceeded
from pipeline.values.folds import incremental
from pipeline.values.frozen import MAX_SIZE
from pipeline.values.messages import Media, Message, ToolResult
from pipeline.values.pauses import Approve, Decided, Decision, Edit, Pending, Provide, Reject
from pipeline.values.storage import SessionKey

MAX_ID = 256  # Characters.


def session_key(app: str, user_id: str, session_id: str) -> SessionKey:
    """The ids, checked. They are compared exactly, as they say who is who."""
    key = SessionKey(app, user_id, session_id)
    for id in key:
        if not isinstance(id, str) or not 0 < len(id) <= MAX_ID:
            field = key._fields[key.index(id)]
            raise ValueError(f"`{field}` must be a str of 1 to {MAX_ID} characters.")
    return key


def user_message(message: Message | str) -> Message:
    """The caller's message, checked."""
    if isinstance(message, str):
        message = Message("user", (message,))
    elif not isinstance(message, Message) or message.role != "user":
        raise TypeError("A run takes a str, or Message.user(...) for images and files.")
    size, blank = 0, True
    for part in message.parts:
        if isinstance(part, str):
            size, blank = size + len(part), blank and (not part or part.isspace())
        elif isinstance(part, Media):
            size, blank = size + len(part.data), False
        else:
            raise InvalidInput(f"A user's message holds text and Media, not {type(part).__name__}.")
    if blank:
        raise InvalidInput("The message is empty. Send some text, an image or a file.")
    if size > MAX_SIZE:
        raise LimitExceeded(
            f"The message is over the limit of {MAX_SIZE:,} characters and bytes. Shorten it, or "
            "pass a large file as Media(mime_type, uri=...)."
        )
    return message


def _open_calls(unanswered: list[str], message: Message) -> list[str]:
    if not isinstance(message, Message):
        raise TypeError("`history` must be a list of Message.user(...) and Message.model(...).")
    if not message.parts:
        raise InvalidInput("`history` has a message with no parts. Leave it out.")
    if sorted(result.call_id for result in message.tool_results) != unanswered:
        raise InvalidInput(
            "In `history`, a message with tool calls must be followed by one Message.tool(...) "
            "that has a ToolResult(value, name=, call_id=) for each."
        )
    return sorted(call.id for call in message.tool_calls)


_unanswered = incremental(_open_calls, list[str]())


async def begin(turn: Turn, history: Sequence[Message]) -> None:
    """Settle what an earlier turn left unfinished, or seed a new session."""
    lease, stored = turn.lease, turn.lease.stored
    turn.journal = Journal(lease)
    turn.history, agent = stored.messages, stored.agent
    if history:
        if stored.messages or stored.journal or stored.pause:
            raise InvalidInput(
                "`history` seeds a new session, and this one has messages. Leave it out, or use "
                "a new session_id."
            )
        if _unanswered(seed := tuple(history)):
            raise InvalidInput("`history` ends with tool calls that have no results. Add them.")
        await lease.commit(seed, agent)
        turn.history = seed
    elif stored.journal or stored.pause:
        waiting, agent = (stored.pause.waiting, stored.pause.agent) if stored.pause else ((), agent)
        left = transcript({step.path: step for step in stored.journal}, waiting=waiting)
        await lease.commit(left, agent)
        turn.history += left
    turn.agent = turn.first_agent = agent if agent in turn.agents else turn.plan.root


async def resume(turn: Turn, decisions: Mapping[str, Decision | Provide]) -> Message:
    """Bind each decision to its call, and give the turn's original input."""
    stored = turn.lease.stored
    if (pause := stored.pause) is None:
        raise InvalidInput(
            "Nothing is pending in this session. It was decided already, or declined by a newer "
            "message, or the user_id or session_id is wrong."
        )
    paths = {pending.id: path for path, pending in pause.waiting.items()}
    verdicts, undecided = dict(pause.verdicts), dict(pause.waiting)
    secrets = {}
    for id, decision in decisions.items():
        if id not in paths:
            raise InvalidInput(
                f"{id!r} is not pending: it is unknown, or was decided already. Nothing was "
                f"changed. The pending ids are {', '.join(paths)}."
            )
        pending = undecided.pop(path := paths[id])
        _check(decision, pending)
        if isinstance(decision, Provide):
            secrets[pending.credential or ""] = decision.secret
        else:
            verdicts[path] = _verdict(decision, pending, verdicts.get(path))
    if turn.credentials:
        for name, secret in secrets.items():
            await turn.credentials.put(turn.key.app, turn.key.user_id, name, secret)

    turn.id, turn.history = pause.invocation_id, stored.messages
    turn.journal = Journal(turn.lease, stored.journal)
    turn.first_agent = stored.agent if stored.agent in turn.agents else turn.plan.root
    turn.pause, turn.agent = pause, pause.agent
    turn.verdicts, turn.undecided = verdicts, undecided
    turn.resumed = frozenset(
        path[:length] for path in (*pause.waiting, *verdicts) for length in range(len(path) + 1)
    )
    for path, output, _ in stored.journal:
        if path[-1] == TEMP_OUTPUT and isinstance(output, ToolResult):
            await turn.apply([Set(output.name, output.value)])
    return pause.message


def _check(decision: object, pending: Pending) -> None:
    fitting: tuple[type, ...] = (Approve, Reject, Edit) if pending.call else (Approve, Reject)
    if pending.kind == "credential":
        fitting = (Provide, Reject)
    if not isinstance(decision, fitting):
        options = " or ".join(f"{kind.__name__}(...)" for kind in fitting)
        raise InvalidInput(f"{pending.id} takes {options}, not {type(decision).__name__}.")


def _verdict(decision: Decision, pending: Pending, earlier: Decided | None) -> Decided:
    if isinstance(decision, Edit) and pending.call:
        return Decided(decision, evolve(pending.call, args=decision.args))
    if isinstance(decision, Approve) and earlier and isinstance(earlier.decision, Edit):
        # What was shown this time came of that edit, so the edit must be made again.
        return Decided(evolve(earlier.decision, by=decision.by), pending.call)
    return Decided(decision, pending.call)
