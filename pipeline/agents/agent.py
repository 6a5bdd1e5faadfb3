"""Agents and workflows, as values. A `Runner` brings them to life."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from attrs import field, frozen
from attrs.validators import ge, instance_of

from pipeline.core.context import Context
from pipeline.core.hooks import NO_HOOKS, Hooks
from pipeline.core.layer import BlockingHandler, check_arity
from pipeline.runtime.models import Model
from pipeline.runtime.runtime import as_hooks
from pipeline.runtime.tools import NAME, TRANSFER, as_tool
from pipeline.values.display import Drawn
from pipeline.values.failures import ToolError
from pipeline.values.frozen import EMPTY, freeze, freeze_mapping
from pipeline.values.messages import ToolCall
from pipeline.values.payloads import ModelRequest, ModelResponse, Tool, Toolset

MAX_NAME = 64 - len(TRANSFER)


@frozen(eq=False, repr=False)
class BaseAgent(Drawn):
    """What agents and workflows share. `output_key` is the state key that gets the reply."""

    name: str = field(validator=instance_of(str))
    description: str = field(default="", kw_only=True)
    hooks: Hooks = field(default=NO_HOOKS, converter=as_hooks, kw_only=True)
    output_key: str | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not NAME.fullmatch(self.name) or len(self.name) > MAX_NAME:
            raise ValueError(
                f"{self.name!r} cannot name an agent, as it also names tools. Use up to {MAX_NAME} "
                "ASCII letters, digits, _ and -, starting with a letter."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def as_tool(self, *, name: str | None = None, description: str | None = None) -> Tool:
        """This agent as a tool of another. It sees only the request, and does not stream."""
        schema = {
            "type": "object",
            "properties": {"request": {"type": "string"}},
            "required": ["request"],
        }
        text = description or self.description or f"Ask the {self.name} agent."
        return Tool(name or self.name, text, schema, Delegate(self))


@frozen(repr=False)
class Delegate:
    """The handler of an agent used as a tool. The runner knows it, and runs the agent itself."""

    agent: BaseAgent

    async def __call__(self, ctx: Context, call: ToolCall) -> ToolError:
        return ToolError(f"The agent {self.agent.name} runs only as a tool of a Runner's agent.")


def _tools(
    tools: Iterable[Tool | Toolset | BaseAgent | Callable[..., Any]],
) -> tuple[Tool | Toolset, ...]:
    if not isinstance(tools, Iterable):
        raise TypeError("`tools` takes a list. Put it in [brackets].")
    return tuple(map(_tool, tools))


def _tool(given: Tool | Toolset | BaseAgent | Callable[..., Any]) -> Tool | Toolset:
    if isinstance(given, BaseAgent):
        return given.as_tool()
    return given if isinstance(given, Toolset) else as_tool(given)


def _handoffs(targets: Iterable[BaseAgent | str]) -> tuple[BaseAgent | str, ...]:
    is_list = isinstance(targets, Iterable) and not isinstance(targets, str)
    found = tuple(targets) if is_list else ()
    if not is_list or not all(isinstance(it, BaseAgent | str) for it in found):
        raise TypeError("`handoffs` must be a list of agents, or of their names.")
    return found


# `kw_only` is on each field: on the class, attrs before 25.4 would apply it to `name` as well.
@frozen(eq=False, repr=False)
class Agent(BaseAgent):
    """A model with instructions, tools, and agents that it may hand over to.

    `settings` go to the provider. `provider_tools`, such as a web search, run at the provider,
    so one is offered only if the tool policies would allow a call of it.
    """

    model: Model | BlockingHandler[ModelRequest, ModelResponse] = field(kw_only=True)
    instructions: str = field(default="", validator=instance_of(str), kw_only=True)
    tools: tuple[Tool | Toolset, ...] = field(default=(), converter=_tools, kw_only=True)
    handoffs: tuple[BaseAgent | str, ...] = field(default=(), converter=_handoffs, kw_only=True)
    output_type: Any = field(default=None, kw_only=True)
    settings: Mapping[str, Any] = field(default=EMPTY, converter=freeze_mapping, kw_only=True)
    provider_tools: list[Mapping[str, Any]] = field(
        default=freeze([]), converter=freeze, kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if isinstance(self.model, str):
            raise TypeError(
                f"`model` takes a model, not a name. Use Gemini({self.model!r}), Anthropic(...) "
                "or another from pipeline.models."
            )
        check_arity(self.model, ("ctx", "request"))
        transfers = [TRANSFER + (it if isinstance(it, str) else it.name) for it in self.handoffs]
        names = [tool.name for tool in self.tools if isinstance(tool, Tool)]
        for name, count in Counter(names + transfers).items():
            if count > 1:
                raise ValueError(
                    f"The agent {self.name} has {count} tools named {name!r}. Remove one, or "
                    "rename it with tool(fn, name=...)."
                )
            if not NAME.fullmatch(name):
                raise ValueError(
                    f"{name!r} cannot name a tool. Use tool(fn, name=...), with up to 64 ASCII "
                    "letters, digits, _ and -, starting with a letter."
                )


def _children(agents: Iterable[BaseAgent]) -> tuple[BaseAgent, ...]:
    children = tuple(agents) if isinstance(agents, Iterable) else ()
    if not children or not all(isinstance(child, BaseAgent) for child in children):
        raise TypeError("A workflow needs a list of one or more agents.")
    return children


@frozen(eq=False, repr=False)
class Workflow(BaseAgent):
    """Agents in a fixed arrangement. Its reply is that of the last."""

    agents: tuple[BaseAgent, ...] = field(converter=_children)


class Sequential(Workflow):
    """Runs its agents in order. Each sees the messages of those before it."""

    __slots__ = ()


class Parallel(Workflow):
    """Runs its agents at once, each blind to the others. If one fails, the rest are cancelled."""

    __slots__ = ()


@frozen(eq=False, repr=False)
class Loop(Workflow):
    """Runs its agents in order, up to `max_iterations` times.

    It stops after any agent if `until(ctx)` is true, or if a tool's result had `ends_loop`.
    """

    max_iterations: int = field(default=10, validator=[instance_of(int), ge(1)], kw_only=True)
    until: Callable[[Any], Awaitable[object] | object] | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.until is not None:
            check_arity(self.until, ("ctx",))
