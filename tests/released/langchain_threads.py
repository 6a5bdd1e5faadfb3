"""Two LangGraph threads: one whose turns are over, and one that a tool has interrupted.

Run under release 0.1.0, this wrote langchain_threads.json.
"""

import json
from base64 import b64decode, b64encode
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt

from middlewares import guardrail, mask
from pipeline import Add, Hooks
from pipeline.hosts.langchain import middleware

FILE = Path(__file__).with_suffix(".json")


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def pay() -> str:
    """Pay."""
    return interrupt("Sure?")


def agent(answers, saver, store, seen):
    async def counting(ctx, request, next):
        ctx = await ctx.apply(Add("n"), Add("user:n"), Add("temp:n"))
        seen.append((ctx, request))
        return await next(ctx, request)

    layers = [middleware(Hooks(model=[guardrail(["hack"]), counting]) + mask())]
    model = Model(messages=iter(answers))
    return create_agent(model, [pay], middleware=layers, checkpointer=saver, store=store)


def thread(id):
    return {"configurable": {"thread_id": id, "user_id": "ann"}}


def load():
    saver, store, data = InMemorySaver(), InMemoryStore(), json.loads(FILE.read_text())
    for kind, blob in data["threads"]:
        config, checkpoint, metadata, writes = saver.serde.loads_typed((kind, b64decode(blob)))
        saver.put(config, checkpoint, metadata, checkpoint["channel_versions"])
        for task, channel, value in writes:
            saver.put_writes(config, [(channel, value)], task)
    for namespace, key, value in data["store"]:
        store.put(tuple(namespace), key, value)
    return saver, store


if __name__ == "__main__":
    saver, store = InMemorySaver(), InMemoryStore()
    usage = {"input_tokens": 3, "output_tokens": 1, "total_tokens": 4}
    paying = AIMessage(
        "", tool_calls=[{"name": "pay", "args": {}, "id": "c"}], usage_metadata=usage
    )
    made = agent(["Hello.", paying], saver, store, [])
    for id, text in ("over", "I am bob@example.com"), ("over", "hack it"), ("waiting", "Pay."):
        made.invoke({"messages": [text]}, thread(id))
    latest = [saver.get_tuple(thread(id)) for id in ("over", "waiting")]
    for one in latest:
        one.config["configurable"] = {"checkpoint_ns": "", **one.config["configurable"]}
    dumped = [saver.serde.dumps_typed([*one[:3], one.pending_writes]) for one in latest]
    items = [[item.namespace, item.key, item.value] for item in store.search(())]
    threads = [[kind, b64encode(blob).decode()] for kind, blob in dumped]
    FILE.write_text(json.dumps({"threads": threads, "store": items}) + "\n")
