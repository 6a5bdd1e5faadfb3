"""The graph that `create_agent` is building, which it does not show to a middleware."""

import ctypes
import inspect
import sys
from operator import methodcaller
from types import FrameType
from typing import Any

from langchain.agents import create_agent
from langchain_core.runnables import RunnableConfig
from langgraph.channels import EphemeralValue
from langgraph.constants import START
from langgraph.graph import StateGraph
from langgraph.pregel._write import ChannelWrite, ChannelWriteEntry

from pipeline.hosts.langchain.host import Host
from pipeline.hosts.langchain.turn import (
    CHANNEL,
    StateChannel,
    Turn,
    begin_turn,
    end_turn,
    read_channels,
    runtime_in,
)
from pipeline.runtime import run_blocking

# A checkpoint of format 1 has this if its input is written, and its turn has yet to begin.
_UNBEGUN = "branch:to:hookstack.before_agent"


def create_agent_frame() -> FrameType | None:
    """The frame of the `create_agent` call that is under way, if there is one."""
    frame, code = inspect.currentframe(), inspect.unwrap(create_agent).__code__
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame


def set_local(frame: FrameType, name: str, value: object) -> None:
    """Rebind a local, as the caller's own list is not ours to change, and may be a tuple."""
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # Before then, `f_locals` was a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def add_turns(graph: StateGraph[Any], host: Host) -> None:
    """Give the graph our channel, and have each new input begin a turn."""
    graph.channels[CHANNEL], graph.__class__ = StateChannel(host), _WithTurns


class _WithTurns(StateGraph[Any]):
    def compile(self, *args: Any, **options: Any) -> Any:
        compiled = super().compile(*args, **options)
        start, channel = compiled.nodes[START], self.channels[CHANNEL]
        own, *others = start.flat_writers
        assert isinstance(own, ChannelWrite) and isinstance(channel, StateChannel)
        compiled.channels[_UNBEGUN] = EphemeralValue(Any)
        reading = {"triggers": [START, _UNBEGUN], "channels": [START, _UNBEGUN]}
        writers = [_Beginning(own, channel.host), *others]
        compiled.nodes[START] = start.copy(
            reading | {"mapper": methodcaller("get", START), "writers": writers}
        )
        return compiled.validate()


class _Beginning(ChannelWrite):
    """Writes the input, and begins a turn. A node for that would cost a step and a checkpoint."""

    def __init__(self, own: ChannelWrite, host: Host) -> None:
        super().__init__(own.writes)
        self.host = host

    def _write(self, input: Any, config: RunnableConfig) -> None:
        if turn := self._turn(config):
            if turn.first_state(config):
                run_blocking(turn.greet(config))
            turn.write(config)
        return super()._write(input, config)

    async def _awrite(self, input: Any, config: RunnableConfig) -> None:
        if turn := self._turn(config):
            await turn.greet(config)
            turn.write(config)
        return super()._write(input, config)

    def _turn(self, config: RunnableConfig) -> Turn | None:
        if runtime_in(config).execution_info:
            return begin_turn(self.host, config)
        # It is `update_state`, which writes as the input also to edit a turn that has only begun.
        first_steps = [one.channel for one in self.writes if isinstance(one, ChannelWriteEntry)]
        if not read_channels(config, first_steps):
            end_turn(config)
        return None
