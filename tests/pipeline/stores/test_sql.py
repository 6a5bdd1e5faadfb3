"""URLs, passwords, what a turn costs, and living without `aclose`."""

import asyncio
import gc
import logging
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest

from pipeline import Message, StoreError
from pipeline.stores import MemoryStore, SQLStore
from tests.helpers import history
from tests.pipeline.samples import AWKWARD
from tests.pipeline.stores.samples import execute, watching
from tests.pipeline.stores.workers import bank
from tests.servers import free_port

PASSWORD = "hunter2"


def python(code, *arguments):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", code, *arguments]
    root = Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize(
    "url",
    [
        "",
        "agent.db",
        "sqlite://agent.db",
        f"mysql://me:{PASSWORD}@127.0.0.1/db",
        f"postgresql://me:{PASSWORD}/db",
        f"postgresql://me:a@{PASSWORD}@127.0.0.1/db",
        f"postgresql://me:1/{PASSWORD}@127.0.0.1/db",
        f"postgresql://me:a@/{PASSWORD}@127.0.0.1/db",
        f"postgresql://me:{PASSWORD}%@127.0.0.1/db",
        f"postgresql://127.0.0.1?user=admin@srv&password={PASSWORD}",
        f"postgresql://me:{PASSWORD}@127.0.0.1/db?nonsense=1",
        f"sqlite+pysqlcipher://:{PASSWORD}@/enc.db",
        f"sqlite://:{PASSWORD}@/enc.db",
        "sqlite+pysqlcipher:///enc.db",
        "sqlite:///agent.db?mode=ro",
        f"host=127.0.0.1 password={PASSWORD}",
    ],
)
def test_a_bad_url_is_refused_at_once_without_being_quoted(url):
    if url.startswith("postgres"):
        pytest.importorskip("psycopg")
    with pytest.raises(ValueError, match="sqlite:///") as caught:
        bank(url, None)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: bank(MemoryStore, None), r"MemoryStore\(\)"),
        (lambda: bank(Path("agent.db"), None), "sqlite:///"),
        (lambda: SQLStore(Path("agent.db")), "sqlite:///"),
        (lambda: MemoryStore(wait=None), "seconds"),
    ],
)
def test_what_is_no_store_is_refused_at_once(make, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        make()


async def test_a_relative_path_is_fixed_when_the_store_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = bank(" sqlite+aiosqlite:///my agent.db\n", None)
    assert list(tmp_path.iterdir()) == []
    monkeypatch.chdir(tmp_path.parent)
    (await runner.run("hi")).unwrap()
    assert (tmp_path / "my agent.db").exists()


@pytest.mark.parametrize("made", [None, "my app.db", "my%20app.db"])
async def test_a_url_with_an_escape_is_one_file_whichever_release_made_it(tmp_path, made):
    if made:
        await bank(f"sqlite:///{tmp_path}/{quote(made)}", None).run("before")
    runner = bank(f"sqlite:///{tmp_path}/my%20app.db", None)
    (await runner.run("hi")).unwrap()
    assert len(await history(runner)) == (4 if made else 2)
    assert [path.name for path in tmp_path.glob("*.db")] == [made or "my app.db"]


def test_a_url_that_could_mean_two_files_is_refused(tmp_path):
    for name in ("my app.db", "my%20app.db"):
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match="both exist"):
        SQLStore(f"sqlite:///{tmp_path}/my%20app.db")


@pytest.mark.parametrize("during", [False, True])
async def test_a_file_that_is_removed_is_reported_until_it_is_back(tmp_path, during):
    folder, away = tmp_path / "data", tmp_path / "away"
    folder.mkdir(), away.mkdir()

    def move(source, target):
        for path in source.iterdir():
            path.rename(target / path.name)

    async def removing(ctx, request, next):
        if ctx.deps:
            move(folder, away)
        return await next(ctx, request)

    runner = bank(f"sqlite:///{folder}/agent.db", None, model=[removing])
    (await runner.run("before")).unwrap()
    if not during:
        move(folder, away)
    for result in (await runner.run("lost", deps=during), await runner.run("lost")):
        assert type(result.failure()) is StoreError and "removed" in result.failure().message
    move(away, folder)
    (await runner.run("after")).unwrap()
    texts = [message.text for message in await history(runner)]
    assert texts[:2] + texts[-2:] == ["before", "ok", "after", "ok"]


async def test_a_locked_file_delays_no_cancellation_and_is_named(sqlite_url, monkeypatch):
    monkeypatch.setattr("pipeline.stores.sql.sqlite.PATIENCE", 2)
    runner = bank(sqlite_url, None)
    (await runner.run("before")).unwrap()
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as other:
        other.execute("BEGIN IMMEDIATE")
        cancelled, left = (asyncio.create_task(runner.run("hi", session_id=id)) for id in "ab")
        await asyncio.sleep(0.1)
        cancelled.cancel()
        done, _ = await asyncio.wait([cancelled, left], return_when=asyncio.FIRST_COMPLETED)
        assert done == {cancelled} and cancelled.cancelled()
        assert "kept it locked" in (await left).failure().message
    (await runner.run("after", session_id="a")).unwrap()


async def test_a_missing_folder_is_reported_and_can_be_mended(tmp_path):
    runner = bank(f"sqlite:///{tmp_path}/new/agent.db", None)
    assert "writable folder" in str((await runner.run("hi")).failure())
    (tmp_path / "new").mkdir()
    (await runner.run("hi")).unwrap()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://postgres:{password}@127.0.0.1:{closed}/db",
        "postgres://nobody:{password}@127.0.0.1:{open}/postgres",
        "postgresql://postgres@127.0.0.1:{open}/missing?password={password}",
        "postgresql://127.0.0.1:{open}/postgres?user=admin@srv&password={password}",
    ],
)
async def test_a_password_is_in_no_error_repr_or_log(postgres, url, caplog):
    store = SQLStore(url.format(password=PASSWORD, open=postgres.port, closed=free_port()))
    with caplog.at_level(logging.DEBUG):
        failure = (await (runner := bank(store, None)).run("hi")).failure()
    assert type(failure) is StoreError and "127.0.0.1" in failure.message
    assert failure.__cause__ is failure.__context__ is None
    assert PASSWORD not in repr([failure, store, runner, caplog.text])


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
async def test_the_databases_own_encoding_does_not_matter(postgres, encoding):
    postgres.execute(f"CREATE DATABASE {encoding} TEMPLATE template0 ENCODING '{encoding}'")
    url = postgres.url(encoding.lower())
    (await bank(url, None).run(AWKWARD, user_id=AWKWARD)).unwrap()
    assert (await history(bank(url, None), user_id=AWKWARD))[0].text == AWKWARD


async def test_a_turn_neither_rewrites_nor_rereads_the_history(database_url, monkeypatch):
    store, other = SQLStore(database_url), bank(database_url, None)
    runner, seed = bank(store, None), [Message.user(f"old {n}") for n in range(50)]
    (await other.run("theirs", history=seed)).unwrap()
    known = await history(runner)
    (await other.run("theirs")).unwrap()

    with watching(monkeypatch) as seen:
        (await runner.run("mine")).unwrap()
        messages = await history(runner)

    assert [it.text for it in messages[52:]] == ["theirs", "ok", "mine", "ok"]
    assert all(new is old for new, old in zip(messages, known, strict=False))
    assert repr(seen).count("theirs") == 1 and "old 4" not in repr(seen)


async def test_a_database_that_was_put_back_to_a_backup_is_read_anew(database_url):
    runner = bank(database_url, None)
    for text in "ab":
        await runner.run(text)
    execute(database_url, "DELETE FROM hookstack_messages WHERE position > 1")
    await bank(database_url, None).run("c")
    assert [it.text for it in await history(runner)] == ["a", "ok", "c", "ok"]


def test_an_unclosed_runner_works_from_one_loop_after_another(database_url):
    runner = bank(database_url, None)
    for _ in range(2):
        asyncio.run(runner.run("hi")).unwrap()
        runner.run_sync("hi").unwrap()
    assert len(asyncio.run(history(runner))) == 8


def test_an_unclosed_runner_works_in_a_fork_and_at_exit_and_never_blocks_it(database_url):
    script = """if True:
        import asyncio, atexit, os, sys, warnings
        from tests.pipeline.stores.workers import bank

        def turn():
            runner.run_sync("hi").unwrap()
            print(len(asyncio.run(runner.session()).messages), flush=True)

        async def abandon():
            await anext(runner.stream("hi", session_id="left"))

        warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads.
        runner = bank(sys.argv[1], None)
        atexit.register(turn)
        turn()
        if not os.fork():
            turn()
            os._exit(0)
        os.wait()
        turn()
        asyncio.run(abandon())
    """
    assert python(script, database_url) == ["2", "4", "6", "8"]


@pytest.mark.parametrize("closing", [True, False])
async def test_connections_end_with_their_runner(postgres_url, closing):
    runner = bank(postgres_url, None)
    await asyncio.gather(*(runner.run("hi", session_id=name) for name in "abcdef"))
    if closing:
        await runner.aclose()
    else:
        del runner
    query = """SELECT 1 FROM pg_stat_activity
        WHERE application_name = 'hookstack' AND datname = current_database()"""
    async with asyncio.timeout(20):
        while execute(postgres_url, query):
            gc.collect()
            await asyncio.sleep(0.01)


def test_sql_loads_only_when_asked_for_and_a_missing_driver_names_its_extra():
    script = """if True:
        import sys, pipeline.stores, middlewares
        print("sqlite3" in sys.modules)
        sys.modules["psycopg"] = None
        try:
            pipeline.stores.SQLStore("postgresql://127.0.0.1/db")
        except ImportError as error:
            print(error)
    """
    loaded, *message = python(script)
    assert loaded == "False" and message[-1] == "hookstack[postgres]."
