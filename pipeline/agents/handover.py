"""Keeps what was withheld from one agent out of its later turns. The stored history stays whole.

A handoff's filter is kept as what the target was shown: for each message, its place in the history,
or else the message as it was edited. What an agent's own layers removed from a user's message is
kept as that message, under a digest of the original.
"""

from pipeline import codec
from pipeline.agents.journal import transcript
from pipeline.agents.turn import Turn
from pipeline.core.context import Context
from pipeline.runtime.pauses import digest
from pipeline.values.effects import PRIVATE, Append, Delete, Set
from pipeline.values.messages import Message
from pipeline.values.payloads import ModelRequest

VIEW = f"{PRIVATE}view"
EDITS = f"{PRIVATE}edits"


async def remember(turn: Turn, history: tuple[Message, ...]) -> None:
    """Store what the agent in charge was shown, if a handoff of this turn filtered it."""
    if turn.handed is None:
        return
    source, target_path, transfer = turn.handed
    before = transcript({at: step for at, step in turn.journal.steps.items() if at < target_path})
    places = {id(message): index for index, message in enumerate(history)}
    items = [
        places[id(it)] if id(it) in places else codec.encode(it) for it in transfer.messages or ()
    ]
    view = {"source": source, "items": items, "covers": len(history) + len(before)}
    await turn.run.apply(Set(VIEW, view))


async def visible(turn: Turn, history: tuple[Message, ...]) -> tuple[Message, ...]:
    """The history as the agent in charge may see it. The agent that filtered it sees it all."""
    view = turn.run.state[VIEW]
    if view["covers"] > len(history):
        return history
    if view["source"] == turn.first_agent:
        await turn.run.apply(Delete(VIEW))
        return history
    shown = [history[it] if isinstance(it, int) else codec.decode(it) for it in view["items"]]
    return (*shown, *history[view["covers"] :])


async def as_edited(ctx: Context, message: Message, kept: Message) -> Context:
    """Note that this agent is to see `kept` for `message`, and make its earlier such edits."""
    own = {key: it for agent, key, it in ctx.state.get(EDITS, ()) if agent == ctx.agent_name}
    if kept is not message and _key(message) not in own:
        await ctx.apply(Append(EDITS, [ctx.agent_name, _key(message), codec.encode(kept)]))
    if not own:
        return ctx

    def shown(said: Message) -> Message:
        edit = own.get(_key(said)) if said.role == "user" and said is not message else None
        return said if edit is None else codec.decode(edit)

    return ctx.with_history(map(shown, ctx.history))


def _key(message: Message) -> str:
    return digest(ModelRequest(message))
