"""Real PostgreSQL and Redis servers on loopback, started on first use.

`postgres_url` is a new, empty database and `redis_url` an emptied Redis. `postgres` and `redis`
are the servers, with `stop()`, `start()` and `restart()`; one left stopped is started again for
the next test. Without the programs tests skip, or fail if HOOKSTACK_REQUIRE_SERVERS=1.
"""

import functools
import glob
import importlib.util
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from pipeline import stores


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def missing(what):
    if os.environ.get("HOOKSTACK_REQUIRE_SERVERS") == "1":
        pytest.fail(f"HOOKSTACK_REQUIRE_SERVERS=1, but this test needs {what}")
    pytest.skip(f"needs {what}")


class Server:
    """A child process that keeps its port and its folder across restarts."""

    stop_signal = signal.SIGTERM
    user = None

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="hookstack-server-"))
        self.process = None

    def start(self):
        if self.process:
            return
        log = self.folder / "log"
        with log.open("ab") as out:
            self.process = subprocess.Popen(
                self.command(), stdout=out, stderr=out, cwd=self.folder, user=self.user
            )
        deadline = time.monotonic() + 60
        while not self.answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.fail(f"{type(self).__name__} did not start:\n{log.read_text()}")
            time.sleep(0.02)

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait(60)
            self.process = None

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Server):
    stop_signal = signal.SIGINT  # Does not wait for clients to leave.
    syncing = False  # Tests are quicker without it.

    def __init__(self, programs):
        super().__init__()
        self.programs = programs
        self.numbers = itertools.count()
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self.user = "nobody"
            shutil.chown(self.folder, self.user)
        subprocess.run(
            [programs / "initdb", "data", "-Upostgres", "-Atrust", "-EUTF8", "--no-locale", "-N"],
            cwd=self.folder,
            user=self.user,
            check=True,
            capture_output=True,
        )

    def command(self):
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-k", self.folder]
        return [self.programs / "postgres", "-D", "data", f"--fsync={self.syncing}", *address]

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def execute(self, statement, database="postgres"):
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def answers(self):
        import psycopg

        try:
            return self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False


class PgBouncer(Server):
    """In transaction mode, with fewer connections to the server than one store has to it."""

    def __init__(self, program, postgres):
        super().__init__()
        self.program, self.user = program, postgres.user
        if self.user:
            shutil.chown(self.folder, self.user)
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
            "server_round_robin = 1\nserver_login_retry = 0\n"
        )

    def command(self):
        return [self.program, "pgbouncer.ini"]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Redis(Server):
    def command(self):
        return ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def execute(self, command):
        with socket.create_connection(("127.0.0.1", self.port), timeout=10) as connection:
            connection.sendall(f"{command}\r\n".encode())
            return connection.recv(4096)

    def answers(self):
        try:
            return self.execute("PING") == b"+PONG\r\n"
        except OSError:
            return False


def postgres_programs():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    if not found:
        missing("PostgreSQL's programs (apt install postgresql)")
    if not importlib.util.find_spec("psycopg"):
        missing("the postgres extra")
    return Path(found).resolve().parent


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres(postgres_programs()) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    if not shutil.which("redis-server"):
        missing("redis-server (apt install redis-server)")
    if not importlib.util.find_spec("redis"):
        missing("the redis extra")
    with Redis() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    postgres_server.start()
    return postgres_server


@pytest.fixture
def redis(redis_server):
    redis_server.start()
    return redis_server


@pytest.fixture
def postgres_url(postgres):
    name = f"test_{next(postgres.numbers)}"
    postgres.execute(f"CREATE DATABASE {name}")
    yield postgres.url(name)
    postgres.start()
    postgres.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def pooled_url(postgres, postgres_url):
    """The database at `postgres_url`, through PgBouncer."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if not program:
        missing("PgBouncer (apt install pgbouncer)")
    with PgBouncer(program, postgres) as pooler:
        pooler.start()
        yield postgres_url.replace(f":{postgres.port}/", f":{pooler.port}/")


@pytest.fixture
def redis_url(redis):
    assert redis.execute("FLUSHALL") == b"+OK\r\n"
    return redis.url()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/agent.db"


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """A new database of each kind."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def new_store(request):
    """Opens a store of each kind. All are on the same data, as another worker's would be."""
    if request.param == "memory":
        return functools.cache(stores.MemoryStore)
    return functools.partial(stores.SQLStore, request.getfixturevalue(f"{request.param}_url"))
