"""Chooses the picture for a value."""

from types import ModuleType

from pipeline.agents.agent import BaseAgent
from pipeline.agents.runner import Runner
from pipeline.agents.session import Session
from pipeline.core.hooks import Hooks
from pipeline.core.stack import Stack
from pipeline.explore import boxes, chat, waterfall
from pipeline.explore.markup import picture, printable
from pipeline.tracing.trace import Trace
from pipeline.values.messages import Message
from pipeline.values.payloads import Reply


def to_html(value: object) -> str:
    """What a notebook shows for a value, as HTML that needs no script, style sheet or network."""
    return str(picture(_painter(value).html(value)))


def to_text(value: object) -> str:
    """A value as lines for a terminal."""
    return printable("\n".join(_painter(value).lines(value)))


def _painter(value: object) -> ModuleType:
    match value:
        case Trace():
            return waterfall
        case Stack() | Hooks() | BaseAgent() | Runner():
            return boxes
        case Message() | Reply() | Session():
            return chat
    raise TypeError(
        f"A {type(value).__name__} has no picture. Pass a Stack, Hooks, Agent, Runner, Message, "
        "Reply, Session or Trace."
    )
