"""Chooses the picture for a value."""

from types import ModuleType
from typing import Any

from returns.result import Failure, Result

from pipeline.agents.agent import BaseAgent
from pipeline.agents.runner import Runner
from pipeline.agents.session import Session
from pipeline.core.hooks import Hooks
from pipeline.core.stack import Stack
from pipeline.explore import boxes, chat, tables, waterfall
from pipeline.explore.markup import FAINT, badge, div, fold, picture, printable, span
from pipeline.values.failures import HookError
from pipeline.values.messages import Message
from pipeline.values.payloads import Reply
from pipeline.values.trace import Trace


def to_html(value: object) -> str:
    """What a notebook shows for a value, as HTML that needs no script, style sheet or network."""
    if isinstance(value, Result) and (html := result_html(value)):
        return html
    return str(picture(_painter(value).html(value)))


def result_html(result: Result[Any, Any]) -> str | None:
    """The picture of what a `Success` or a `Failure` holds, if that has one."""
    failed = isinstance(result, Failure)
    held = result.failure() if failed else result.unwrap()
    if not isinstance(held, Reply | HookError):
        return None
    labels = [badge("Failure", "red") if failed else badge("Success", "green")]
    if isinstance(held, Reply) and held.status != "done":
        labels += [badge(held.status, "red" if held.blocked else "purple")]
    heading = div("display:flex;gap:4px;margin-bottom:4px", *labels)
    trace = [fold(span(FAINT, "trace"), waterfall.html(held.trace))] if held.trace else []
    return str(picture(heading, chat.html(held), *trace))


def to_text(value: object) -> str:
    """A value as lines for a terminal."""
    return printable("\n".join(_painter(value).lines(value)))


def _painter(value: object) -> ModuleType:
    match value:
        case Trace():
            return waterfall
        case Stack() | Hooks() | BaseAgent() | Runner():
            return boxes
        case Message() | Reply() | Session() | HookError():
            return chat
        case _ if hasattr(value, "tables"):
            return tables
    raise TypeError(
        f"A {type(value).__name__} has no picture. Pass a Stack, Hooks, Agent, Runner, Message, "
        "Reply, Session, Trace, or the result of a run, a probe, an evaluation or a backtest."
    )
