"""The agent whose cache entries and counts are in `written_by_0.1.0.json`."""

from typing import Annotated

from middlewares import budget, cache, rate_limit
from pipeline import Agent, Hooks, Runner, ToolCall
from pipeline.testing import Scripted


def shop(store, ran, database=None):
    def stock(item: str, size: Annotated[int, "In EU sizes"], limit: int = 10):
        """Count what is in stock.

        It is as of last night.

        Args:
            item: What to count.

        Returns:
            The number of pairs.

        Note:
            Sizes run small.
        """
        ran.append(item)
        return {"pairs": 3}

    model = Scripted(ToolCall("stock", {"item": "boots", "size": "42"}), "Three.", repeat=True)
    limits = [budget(calls=3, per="user"), rate_limit("2/day", store=store)] if database else []
    hooks = Hooks(run=limits, model=[cache(store=store)], tool=[cache(["stock"], store=store)])
    agent = Agent("shop", model=model, instructions="Help.", tools=[stock])
    return Runner(agent, hooks=hooks, store=database), model
