"""ADK's tool confirmations, as which a pause is put to the client, and its answers read."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from google.adk.agents.context import Context as AdkContext
from google.adk.events import Event
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types

from pipeline import Approve, Edit, InvalidInput, Pending, Reject, thaw
from pipeline.values.pauses import Decision

ASK = "adk_request_confirmation"
Question = types.FunctionCall
Answers = dict[str | None, types.FunctionResponse]


def shown(pending: Pending) -> Any:
    """The payload of the confirmation for a pause."""
    return pending.call and {"name": pending.call.name, "args": thaw(pending.call.args)}


def decision(confirmation: ToolConfirmation, pending: Pending) -> Decision:
    """A client may send back the payload that it was shown, with or without changes."""
    payload = confirmation.payload or {}
    if not confirmation.confirmed:
        said = payload if isinstance(payload, dict) else {"reason": payload}
        return Reject(str(said.get("reason") or ""), by=str(said.get("by") or ""))
    name, asked = (pending.call.name, pending.call.args) if pending.call else ("", {})
    if not (
        isinstance(payload, dict)
        and payload.keys() <= {"name", "args", "reason", "by"}
        and payload.get("name", name) == name
        and isinstance(payload.get("args", {}), dict)
    ):
        raise InvalidInput(
            'To edit a call, confirm it with the payload {"args": {...}}, which may also have '
            '"by". This payload has something else, so nothing was run, and the call still waits.'
        )
    args, by = payload.get("args", asked), str(payload.get("by") or "")
    return Approve(by=by) if args == asked else Edit(args, by=by)


def call_of(question: Question) -> dict[str, Any]:
    """The call that ADK makes again when this is answered."""
    return (question.args or {}).get("originalFunctionCall") or {}


def _questions(event: Event) -> list[Question]:
    return [call for call in event.get_function_calls() if call.name == ASK]


def open_questions(events: Iterable[Event]) -> dict[str | None, Question]:
    """By id, those whose call has not been made again with an answer."""
    questions: dict[str | None, Question] = {}
    answered = set()
    for event in events:
        questions |= {call.id: call for call in _questions(event)}
        for response in event.get_function_responses():
            if response.id in questions:
                answered.add(response.id)
            for id in [id for id in answered if call_of(questions[id]).get("id") == response.id]:
                answered.remove(id)
                del questions[id]
    return questions


def unfinished(events: Sequence[Event]) -> list[types.FunctionCall]:
    """The calls that ADK may yet read: questions, their subjects, and any with no result."""
    done = {told.id for event in events for told in event.get_function_responses()}
    done -= {call_of(question).get("id") for question in open_questions(events).values()}
    calls = (call for event in events for call in event.get_function_calls())
    return [call for call in calls if call.name == ASK or call.id not in done]


def last_message(events: Sequence[Event]) -> int:
    """The index of the client's last message."""
    own = (at for at in reversed(range(len(events))) if events[at].author == "user")
    return next(own, -1)


def answers(events: Iterable[Event], ids: Collection[str | None]) -> Answers:
    """The client's latest answer to each of these questions."""
    given = (event.get_function_responses() for event in events if event.author == "user")
    return {answer.id: answer for message in given for answer in message if answer.id in ids}


def _is_about(question: Question, pending: Pending) -> bool:
    asked = (question.args or {}).get("toolConfirmation", {})
    return (pending.reason, shown(pending)) == (asked.get("hint", ""), asked.get("payload"))


def answers_to(pending: Pending, adk: AdkContext) -> bool:
    """Whether the answer with which ADK makes this call again is one to this pause."""
    events = adk.session.events
    questions = open_questions(events)
    return any(
        call_of(questions[id]).get("id") == adk.function_call_id
        and _is_about(questions[id], pending)
        for id in answers(events[last_message(events) :], questions)
    )


def take_answers(events: list[Event], waiting: Collection[Pending]) -> None:
    """Check the client's answers, and put them as ADK needs them. What is stored does not change.

    ADK reads the last message alone, shows it to one branch, and makes a call again for each answer
    in it, though several questions may be about one `AgentTool`.
    """
    questions = {call.id: call for event in events for call in _questions(event)}
    last = last_message(events)
    for at, event in enumerate(events):
        for id, answer in answers([event], questions).items():
            try:
                confirmation = ToolConfirmation.from_response_dict(answer.response or {})
                for pending in waiting:
                    if _is_about(questions[id], pending):
                        decision(confirmation, pending)
            except (InvalidInput, ValueError):
                if at == last:
                    raise
                events[at] = event.model_copy(update={"content": None})  # It was refused then.
    message, still_open = events[last], open_questions(events)
    given = sorted(answers([message], questions), key=still_open.__contains__)
    if len(given) > 1:
        extra = set(given) - set({call_of(questions[id]).get("id"): id for id in given}.values())
        rest = answering(one for one in message.get_function_responses() if one.id not in extra)
        events.insert(last + 1, message.model_copy(update={"content": rest, "branch": None}))


def forget_unused(events: list[Event], inside: Iterable[Event]) -> None:
    """Drop earlier answers that never reached their questions, `inside` an `AgentTool`.

    ADK takes an answer for used once that tool has given any result.
    """
    still_open = open_questions(inside)
    for at, event in enumerate(events[: last_message(events)]):
        if answers([event], still_open):
            rest = [one for one in event.get_function_responses() if one.id not in still_open]
            events[at] = event.model_copy(update={"content": answering(rest) if rest else None})


def answering(given: Iterable[types.FunctionResponse]) -> types.Content:
    """A client's message with these answers."""
    return types.Content(role="user", parts=[types.Part(function_response=one) for one in given])


def asking(like: Event, questions: Collection[Question]) -> Event:
    """An event that puts these questions to the client, from the agent of the event `like`."""
    parts = [types.Part(function_call=question) for question in questions]
    return Event(
        invocation_id=like.invocation_id,
        author=like.author,
        branch=like.branch,
        content=types.Content(role="model", parts=parts),
        long_running_tool_ids={question.id or "" for question in questions},
    )


def answered(events: Sequence[Event]) -> set[str]:
    """The agents whose questions the client's last message answers."""
    ids = {answer.id for answer in events[last_message(events)].get_function_responses()}
    return {event.author for event in events if any(one.id in ids for one in _questions(event))}


def asking_again(events: Sequence[Event], agent_name: str) -> Event:
    """An event that repeats the open questions of an agent's latest turn."""
    own = [event for event in events if event.author == agent_name]
    turn = [event for event in own if event.invocation_id == own[-1].invocation_id]
    asked = {question.id for event in turn for question in _questions(event)}
    return asking(own[-1], [one for id, one in open_questions(events).items() if id in asked])


def passed_on(question: Question, outer: Question) -> Question:
    """A question from inside an `AgentTool`, as one about the call of that tool."""
    inner, asked = call_of(question), (question.args or {}).get("toolConfirmation", {})
    payload = {"name": inner.get("name"), "args": inner.get("args", {})}
    args = {
        "originalFunctionCall": call_of(outer),
        "toolConfirmation": {"payload": payload} | asked,
    }
    return question.model_copy(update={"args": args})
