"""A turn that uses every stored record, and short ways to write sessions."""

import json
import re
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from pipeline import Approve, Edit, Message, Pending, Reject, ToolCall
from pipeline.stores.base import Pause, Step, Transfer
from pipeline.stores.sql.database import SQL
from pipeline.values.pauses import Decided
from pipeline.values.storage import SessionKey
from tests.pipeline.samples import AWKWARD, CONVERSATION, SIGNED

# Written by release 0.1.0. Never regenerate it: every later release must open it as it is.
DUMP = json.loads(Path(__file__).with_name("version1.json").read_text())
KEY = SessionKey("app", "user", "session")
CALL = ToolCall("pay", {"to": AWKWARD}, "c1", provider=SIGNED)
JOURNAL = (
    Step((-1,), CONVERSATION[0], "history"),
    Step((0, 0), CONVERSATION[3], "turn"),
    Step((0, 0, 1), CONVERSATION[2].parts[0], "history"),
    Step((0, 2**30), Transfer("b", None), "replay"),
    Step((1,), Transfer("b", ()), "replay"),
    Step((2,), Transfer("b", CONVERSATION[3:]), "replay"),
)
PAUSE = Pause(
    Message.user("go"),
    "invocation",
    "b",
    {
        (0, 2): Pending("p1", CALL, "Sure?", None, "b", *KEY[1:]),
        (): Pending("p2", None, "Log in.", "bank"),
    },
    {
        (1,): Decided(Approve(by="x"), CALL),
        (2,): Decided(Reject("No.", by="y"), None),
        (3,): Decided(Edit({"type": ["json"]}, by="z"), CALL),
    },
)


@asynccontextmanager
async def held(store, key=KEY):
    lease = await store.lease(key)
    try:
        yield lease
    finally:
        await lease.release()


async def say(store, key, *texts):
    async with held(store, key) as lease:
        await lease.commit(tuple(map(Message.user, texts)), "a")


async def pause_in(store, key):
    pending = Pending("/".join(key), CALL, "Sure?", None, "a", *key[1:])
    async with held(store, key) as lease:
        await lease.write(JOURNAL[:1], PAUSE._replace(waiting={(0,): pending}))
    return pending


def execute(url, statement, values=None):
    """Run SQL behind the store's back."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"))
    else:
        import psycopg

        connection = psycopg.connect(url)
        statement = re.sub(r":(\w+)", r"%(\1)s", statement) if values else statement
    with closing(connection), connection:
        for each in values if isinstance(values, list) else [values]:
            cursor = connection.execute(statement, *[each] if each else [])
        names = [column[0] for column in cursor.description or ()]
        return [dict(zip(names, row, strict=True)) for row in cursor] if names else None


@contextmanager
def watching(monkeypatch):
    """Each statement that any store runs in this block, with its values and its rows."""
    seen, exchange = [], SQL._exchange

    def noted(sql, batch):
        rows = exchange(sql, batch)
        seen.extend((*statement, its) for statement, its in zip(batch, rows, strict=True))
        return rows

    with monkeypatch.context() as patch:
        patch.setattr(SQL, "_exchange", noted)
        yield seen


def restore(url, tables):
    """Make a version 1 database with these rows."""
    for statement in DUMP["schema"]["both"] + DUMP["schema"][url.partition(":")[0]]:
        execute(url, statement)
    for table, rows in tables.items():
        names = list(rows[0])
        insert = f"INSERT INTO {table} ({', '.join(names)}) VALUES (:{', :'.join(names)})"
        execute(url, insert, [{k: _cell(v) for k, v in row.items()} for row in rows])


def _cell(value):
    return value["bytes"].encode("utf-8", "surrogateescape") if isinstance(value, dict) else value
