"""Pydantic AI's durable execution, on DBOS and SQLite: the hooks hold, or nothing runs."""

import pytest

pytest.importorskip("pydantic_ai")
pytest.importorskip("dbos")

from dbos import DBOS
from pydantic_ai import Agent, UserError
from pydantic_ai.durable_exec.dbos import DBOSAgent, DBOSDurability
from pydantic_ai.models.test import TestModel

from middlewares import authorize, redact
from pipeline import Hooks
from pipeline.hosts.pydantic_ai import wrap
from tests.helpers import ADDRESS

pytestmark = pytest.mark.filterwarnings("ignore:`DBOSAgent` is deprecated")

HOOKS = Hooks(model=[redact()], tool=[authorize({"pay": ["admin"], "ask": ["user"]})])


@pytest.fixture
def engine(tmp_path):
    url = f"sqlite:///{tmp_path}/dbos.db"
    DBOS(config={"name": "test", "system_database_url": url, "enable_otlp": False})
    yield
    DBOS.destroy(destroy_registry=True)


def test_a_workflow_is_refused_and_one_step_is_under_the_hooks(engine):
    paid = []

    def pay() -> None:
        paid.append(True)

    def plain(name, tool=pay, **options):
        return Agent(TestModel(custom_output_text=ADDRESS), name=name, tools=[tool], **options)

    durable = plain("durable", capabilities=[DBOSDurability()])

    async def ask() -> str:
        return (await durable.run("hi")).output

    agents = {"itself": wrap(durable, HOOKS), "delegate": wrap(plain("caller", ask), HOOKS)}
    older = DBOSAgent(wrap(plain("older"), HOOKS))
    with pytest.raises(ValueError, match="Runner with a store"):
        wrap(DBOSAgent(plain("inside")), HOOKS)

    @DBOS.step()
    def step(name):
        return agents[name].run_sync("hi").output

    @DBOS.workflow()
    def flow(name, in_a_step):
        return step(name) if in_a_step else agents[name].run_sync("hi").output

    DBOS.launch()
    for name in agents:
        with pytest.raises(UserError, match="in one step"):
            flow(name, False)
        assert flow(name, True) == "[EMAIL REDACTED]"
    with pytest.raises(UserError, match="in one step"):
        older.run_sync("hi")
    assert not paid
