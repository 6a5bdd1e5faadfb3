"""Keeps a handoff's filter in force on later turns, which go straight to its target.

The stored history stays whole. A private key of the state holds what the target was shown: for
each message, its place in the history, or else the message itself as it was edited.
"""

from pipeline import codec
from pipeline.agents.journal import transcript
from pipeline.agents.turn import Turn
from pipeline.values.effects import PRIVATE, Delete, Set
from pipeline.values.messages import Message

VIEW = f"{PRIVATE}view"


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
