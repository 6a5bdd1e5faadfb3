"""The agent loop: ask the model, run the calls that it makes, and ask again."""

from collections.abc import Mapping
from itertools import count
from operator import attrgetter
from typing import Any

from attrs import evolve, frozen
from returns.result import Failure, Success

from pipeline.agents.agent import Agent
from pipeline.agents.calls import answer, answer_together
from pipeline.agents.flow import rejection
from pipeline.agents.template import render
from pipeline.agents.turn import Frame, turn_of
from pipeline.core.context import Context
from pipeline.core.layer import Handler, Outcome, name_of
from pipeline.runtime.models import Model, counted, routed
from pipeline.values.events import TextChunk
from pipeline.values.failures import InvalidInput, LimitExceeded
from pipeline.values.ids import new_id
from pipeline.values.messages import Message, ToolCall, ToolResult
from pipeline.values.pauses import Path
from pipeline.values.payloads import Handoff, ModelRequest, ModelResponse, Reply, Tool

_is_final = attrgetter("final")


@frozen(eq=False, repr=False)
class Kit:
    """An agent with its stacks composed. `transfers` maps a tool's name to its target's."""

    agent: Agent
    model_name: str
    output_schema: Mapping[str, Any] | None
    offered: tuple[Tool, ...]
    tools: Mapping[str, Tool]
    transfers: Mapping[str, str]
    model: Model
    tool: Handler[ToolCall, ToolResult]
    handoff: Handler[Handoff, Handoff]


async def converse(kit: Kit, ctx: Context, path: Path, frame: Frame) -> Outcome[Reply]:
    """What an agent does inside its `agent` stack."""
    turn, name, messages = turn_of(ctx), kit.agent.name, frame.messages
    for round in count():
        here = (*path, round)
        asked = await _ask(kit, ctx, here, messages)
        if not isinstance(asked, Message):
            return asked
        message = asked
        if not (calls := message.tool_calls):
            break
        messages += (message,)
        if len(calls) == 1 and calls[0].name not in kit.transfers:
            only = await answer(kit, ctx, (*here, 0), calls[0])
            results = [only] if isinstance(only, ToolResult) else only
        else:
            results = await answer_together(kit, ctx, here, calls, messages)
        if not isinstance(results, list):
            return results
        if transfer := turn.transfers.get(ctx._path):
            return Success(Reply(agent_name=name, handoff=transfer.target, usage=turn.usage))
        if final := next(filter(_is_final, results), None):
            message = Message.model(final.text)
            speaker = Context(turn, turn.state, name, (*path, round + 1), ctx._channel)
            await speaker.send(TextChunk(message.text))
            break
        turn.journal.rounds[here] = answered = Message("tool", results)
        messages += (answered,)
    return Success(Reply(message.text, message=message, agent_name=name, usage=turn.usage))


async def _ask(
    kit: Kit, parent: Context, path: Path, messages: tuple[Message, ...]
) -> Message | Outcome[Reply]:
    """The model's next message, entered in the journal; or the failure that ends the agent."""
    turn, agent = turn_of(parent), kit.agent
    if turn.pause and isinstance(replayed := turn.journal.get(path), Message):
        return replayed
    turn.model_calls += 1
    if turn.model_calls > (cap := turn.plan.limits.model_calls):
        advice = "If that many are expected, raise Runner(max_model_calls=...)."
        return Failure(LimitExceeded(f"The run reached its cap of {cap} model calls. {advice}"))
    try:
        instructions = render(agent.instructions, turn.state)
    except InvalidInput as missing:
        return Failure(missing)
    request = ModelRequest(
        messages,
        instructions,
        kit.offered,
        kit.output_schema,
        kit.model_name,
        agent.settings,
        agent.provider_tools,
    )
    ctx = Context(turn, turn.state, agent.name, path, parent._channel if turn.emit else None)
    result = await kit.model(ctx, request)
    if type(result) is not Success:
        return turn.failed(result, ctx)  # type: ignore[no-any-return]
    message: Message = result.unwrap().message
    if message.role != "model":
        message = evolve(message, role="model")
    if not (calls := message.tool_calls):
        turn.journal.note(path, message)
        return message
    if len(calls) > 1 or not calls[0].id:
        message = _with_ids(message)
    # A layer round us that may rewrite text will see only the last message, so not this one's.
    unseen = parent._channel is not turn.channel
    await turn.journal.write(path, message.with_text("") if unseen else message)
    return message


def caller(model: Any) -> Model:
    """The innermost handler of an agent's `model` stack."""
    name, route = name_of(model), routed(model)

    async def call(ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        turn = turn_of(ctx)
        if turn.pause and (refusal := rejection(ctx)) is not None:
            return refusal
        result: Outcome[ModelResponse]
        if turn.pause and (held := turn.held(ctx._path, request)):
            result = Success(ModelResponse(held))
        else:
            earlier = len(turn.spends)
            result = counted(await route(ctx, request), name, turn, earlier)
        if type(result) is Success:
            turn.answers[ctx._path] = request, result
        return result

    call.__name__ = name
    return call


def _with_ids(message: Message) -> Message:
    """The message with an id of its own on each call."""
    taken, parts = {""}, []
    for part in message.parts:
        if isinstance(part, ToolCall):
            part = evolve(part, id=f"call_{new_id()}") if part.id in taken else part
            taken.add(part.id)
        parts.append(part)
    return Message(message.role, parts, provider=message.provider)
