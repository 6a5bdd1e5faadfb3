"""Tries hooks on past conversations."""

import asyncio
from collections import Counter
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Sized,
)
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from attrs import field, frozen

from pipeline.agents.agent import BaseAgent
from pipeline.agents.plan import Plan, plan_for
from pipeline.agents.session import Session
from pipeline.core.hooks import NO_HOOKS, Hooks
from pipeline.explore.progress import progress
from pipeline.runtime import Runtime, run_blocking
from pipeline.runtime.trials import Trial
from pipeline.testing.replaying import (
    TURN_POINTS,
    Act,
    Conversation,
    Rehearsal,
    check_concurrency,
    runtime_for,
    together,
    tool_named,
)
from pipeline.tracing.rows import rows_of
from pipeline.values.display import Drawn, Table, clip
from pipeline.values.frozen import EMPTY
from pipeline.values.messages import Message, ToolCall
from pipeline.values.storage import SessionKey
from pipeline.values.verdicts import Verdict

_MAX_TEXT = 200  # Characters of a finding's text.

Past: TypeAlias = Session | Sequence[Message]


class Finding(NamedTuple):
    """What a layer would have done in one turn, and what the baseline did there.

    `turn` counts from 0, refused turns included. `text` is the user's message or the tool call,
    without anything that a layer removed.
    """

    user_id: str
    session_id: str
    turn: int
    verdict: Verdict | None
    was: Verdict | None
    text: str


@frozen(repr=False)
class Backtest(Drawn):
    """What hooks would have done. If they were `compared`, only what differs from the baseline."""

    findings: list[Finding]
    sessions: int
    turns: int
    compared: bool = field(default=False, kw_only=True)

    def rows(self) -> list[dict[str, Any]]:
        """The findings with a column for each field of their verdicts, for a DataFrame or a CSV."""
        return [
            {name: getattr(finding, name) for name in ("user_id", "session_id", "turn", "text")}
            | {
                prefix + name: getattr(verdict, name, None)
                for prefix, verdict in (("", finding.verdict), ("was_", finding.was))
                for name in ("layer", "point", "outcome", "reason")
            }
            for finding in self.findings
        ]

    def __repr__(self) -> str:
        return f"<Backtest of {self.turns:,} turns: {len(self.findings):,} findings>"

    def tables(self) -> list[Table]:
        """What is drawn of it."""
        sides = ("would be", "was") if self.compared else ("would be",)

        def verdicts(finding: Finding) -> list[Verdict | str]:
            return [verdict or "passed" for verdict in (finding.verdict, finding.was)[: len(sides)]]

        def kind(verdict: Verdict | str) -> Verdict | str:
            if isinstance(verdict, str):
                return verdict
            return Verdict(verdict.layer, verdict.point, verdict.outcome)

        kinds = Counter(tuple(map(kind, verdicts(finding))) for finding in self.findings)
        totals = [(*kind, number) for kind, number in kinds.most_common()]
        rows = [
            (found.user_id or None, found.session_id, found.turn, found.text, *verdicts(found))
            for found in self.findings
        ]
        title = f"Backtest of {self.turns:,} turns in {self.sessions:,} sessions"
        if not rows:
            nothing = "nothing differs from the baseline" if self.compared else "no layer would act"
            return [Table(title, (), [("findings", nothing)])]
        return [
            Table.first(title, (*sides, "findings"), totals),
            Table.first("Findings", ("user", "session", "turn", "text", *sides), rows),
        ]


def backtest(
    hooks: Hooks,
    sessions: Iterable[Past] | AsyncIterable[Past],
    baseline: Hooks | None = None,
    *,
    agent: BaseAgent | None = None,
    state: Mapping[str, Any] = EMPTY,
    deps: Any = None,
    concurrency: int = 16,
) -> Backtest:
    """Replay past conversations through `hooks`, and list what they would have done. It blocks.

    The record stands in for every model and tool, and no store, cache or counter is touched. A
    layer's own model, such as a judge's, is called.

    Args:
        hooks: The hooks to try.
        sessions: `Session`s or lists of messages, such as `runner.all_sessions()`.
        baseline: Hooks to compare with. Only what differs is then listed.
        agent: The agent, so that layers see its name, its instructions, and its tools' arguments
            with their defaults. Its own hooks are not run.
        state: Values to set in every session, over its stored state.
        deps: `ctx.deps`.
        concurrency: How many users' sessions are replayed at once.
    """
    check_concurrency(concurrency)
    for name, given in ("hooks", hooks), ("baseline", NO_HOOKS if baseline is None else baseline):
        if not isinstance(given, Hooks):
            raise TypeError(f"`{name}` must be a Hooks, as in Hooks(model=[...], tool=[...]).")
    if not isinstance(agent, BaseAgent | None):
        raise TypeError("`agent` must be an Agent or a workflow, such as runner.agent.")
    if isinstance(sessions, Session) or not isinstance(sessions, Iterable | AsyncIterable):
        raise TypeError("`sessions` takes runner.all_sessions(), or a list. Put it in [brackets].")
    plan = None if agent is None else plan_for(agent, NO_HOOKS, 1, 1)
    sides = [
        _Side(runtime_for(side, plan), Trial(recount=True), plan, state, deps)
        for side in (hooks, baseline)
        if side is not None
    ]
    findings: list[Finding] = []
    number = turns = 0
    with progress("sessions", len(sessions) if isinstance(sessions, Sized) else None) as advance:
        for batch in _batches(sessions, concurrency):
            pasts = [_as_session(number + index, past) for index, past in enumerate(batch)]
            for found, played in run_blocking(_replay_all(sides, pasts, number)):
                findings += found
                turns += played
            number += len(batch)
            advance(len(batch))
    return Backtest(findings, number, turns, compared=baseline is not None)


def _batches(sessions: Iterable[Past] | AsyncIterable[Past], size: int) -> Iterator[list[Past]]:
    """A plain iterator is read on the caller's thread, as a database's cursor must be."""

    async def take(source: AsyncIterator[Past]) -> list[Past]:
        batch: list[Past] = []
        while len(batch) < size and (past := await anext(source, None)) is not None:
            batch.append(past)
        return batch

    if isinstance(sessions, AsyncIterable):
        awaited = aiter(sessions)
        return iter(lambda: run_blocking(take(awaited)), [])
    plain = iter(sessions)
    return iter(lambda: list(islice(plain, size)), [])


def _as_session(number: int, past: Past) -> Session:
    if isinstance(past, Session):
        return past
    messages = tuple(past) if isinstance(past, Iterable) else None
    if messages is None or not all(isinstance(message, Message) for message in messages):
        raise TypeError(
            f"Session {number} is neither a Session nor a list of Message.user(...) and "
            "Message.model(...). For one conversation, pass [messages]."
        )
    return Session(messages, EMPTY, (), session_id=str(number))


class _Side(NamedTuple):
    """The hooks on trial, or the baseline, with all that they have written so far."""

    runtime: Runtime
    trial: Trial
    plan: Plan | None
    state: Mapping[str, Any]
    deps: Any


async def _replay_all(
    sides: Sequence[_Side], sessions: Sequence[Session], first: int
) -> list[tuple[list[Finding], int]]:
    """One user's sessions go in order, as they share state."""
    keys = [_key(first + index, session) for index, session in enumerate(sessions)]
    locks = {key.user_id or key: asyncio.Lock() for key in keys}

    async def in_turn(key: SessionKey, session: Session) -> tuple[list[Finding], int]:
        async with locks[key.user_id or key]:
            return await _replay(sides, key, session)

    return await together(partial(in_turn, *pair) for pair in zip(keys, sessions, strict=True))


def _key(number: int, session: Session) -> SessionKey:
    user_id = session.user_id
    return SessionKey("default", user_id, session.session_id or str(number))


async def _replay(
    sides: Sequence[_Side], key: SessionKey, session: Session
) -> tuple[list[Finding], int]:
    opening, turns = _turns(session)
    names = dict.fromkeys(call.name for message in session.messages for call in message.tool_calls)
    agents = sides[0].plan.bound.values() if sides[0].plan else ()
    known = {tool.name for agent in agents for tool in agent.offered}
    tools = tuple(tool_named(name) for name in names if name not in known)
    conversations = [
        Conversation(side.plan, side.plan.root if side.plan else "agent", tools, opening)
        for side in sides
    ]
    # A budget's stored count is what all these turns came to, and not what they started from.
    stored = {
        name: value for name, value in session.state.items() if "budget" not in name.split(":")[:-2]
    }
    findings: list[Finding] = []
    for number, (recorded, was_refused) in enumerate(turns):
        rehearsals = []
        for side, conversation in zip(sides, conversations, strict=True):
            state = {**stored, **side.state}
            rehearsal = Rehearsal(
                side.runtime, side.trial, **key._asdict(), state=state, deps=side.deps
            )
            history = conversation.history
            await conversation.play(rehearsal, recorded)
            if was_refused:  # The turns that follow were made without it.
                conversation.history = history
            side.trial.end(key, rehearsal.run.id)
            rehearsals.append(rehearsal)
        differences = _differences(*(rehearsal.acts() for rehearsal in rehearsals))
        hiders = [rehearsal.hider() for rehearsal in rehearsals] if differences else []
        for new, old in differences:
            text = _text_of(new or old, recorded[0], hiders)
            verdicts = new and new.verdict, old and old.verdict
            findings.append(Finding(session.user_id, key.session_id, number, *verdicts, text))
    for side in sides:
        side.trial.end(key)
    return findings, len(turns)


def _turns(session: Session) -> tuple[tuple[Message, ...], list[tuple[list[Message], bool]]]:
    """What came before the first turn; and each turn's messages, with whether it was refused."""
    opening: list[Message] = []
    turns: list[tuple[int, bool, list[Message]]] = []
    for position, message in enumerate(session.messages):
        if message.role == "user":
            turns.append((position, False, []))
        (turns[-1][2] if turns else opening).append(message)
    turns += [(position, True, list(messages)) for position, messages in session.refused]
    turns.sort(key=lambda turn: (turn[0], not turn[1]))
    return tuple(opening), [(messages, refused) for _, refused, messages in turns if messages]


def _differences(new: list[Act], old: Sequence[Act] = ()) -> list[tuple[Act | None, Act | None]]:
    """The acts that only one side has, each with its nearest counterpart on the other, if any."""
    others = list(old)

    def take(act: Act, likeness: Callable[[Act], object]) -> Act | None:
        alike = (index for index, other in enumerate(others) if likeness(other) == likeness(act))
        index = next(alike, None)
        return None if index is None else others.pop(index)

    def sameness(act: Act) -> object:
        return act.path, act.verdict.layer, act.verdict.outcome, act.edits()

    changed = [act for act in new if take(act, sameness) is None]
    counterparts: list[Act | None] = [None] * len(changed)
    for likeness in _LIKENESSES:
        counterparts = [
            found or take(act, likeness) for act, found in zip(changed, counterparts, strict=True)
        ]
    return [*zip(changed, counterparts, strict=True), *((None, other) for other in others)]


_LIKENESSES: tuple[Callable[[Act], object], ...] = (
    lambda act: (act.path, act.verdict.layer),
    lambda act: (act.path, act.verdict.outcome == "edited"),
    # A turn can be refused only once, on whichever stack.
    lambda act: (act.verdict.point in TURN_POINTS and act.verdict.outcome == "refused") or id(act),
)


def _text_of(act: Act | None, asked: Message, hiders: Sequence[Callable[[str], str]]) -> str:
    payload = act and act.record.payload
    rows = rows_of(payload if isinstance(payload, ToolCall) else asked)
    text = " ".join(row.text for row in rows)
    for hide in hiders:
        text = hide(text)
    return clip(text, _MAX_TEXT)
