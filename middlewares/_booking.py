"""The demo's booking support agent, and a stand-in for its model."""

import re

from middlewares import authorize, cache, guardrail, log, redact, retry
from pipeline import Agent, Context, Hooks, Model, ModelRequest, Set, ToolCall, ToolError
from pipeline.testing import Scripted

BOOKINGS = {
    "BK001": {"trip": "Lisbon to Oslo", "date": "2027-03-14", "contact": "guest@example.com"},
    "BK002": {"trip": "Nairobi to Paris", "date": "2027-05-02", "contact": "travel@example.org"},
}


def _find(ctx: Context, booking_id: str) -> str:
    id = "".join(booking_id.split()).upper()
    if id not in BOOKINGS or ctx.state.get(f"user:deleted:{id}"):
        raise ToolError(f"There is no booking {booking_id}.")
    return id


async def search_bookings(ctx: Context, booking_id: str) -> dict[str, str]:
    """Look up a booking's trip, date and contact email address.

    Args:
        booking_id: The id of the booking, such as BK001.
    """
    id = _find(ctx, booking_id)
    return {"id": id, **BOOKINGS[id]}


async def delete_booking(ctx: Context, booking_id: str) -> str:
    """Delete a booking.

    Args:
        booking_id: The id of the booking, such as BK001.
    """
    id = _find(ctx, booking_id)
    await ctx.apply(Set(f"user:deleted:{id}", True))
    return f"Booking {id} is deleted."


def booking_agent(model: Model | None = None) -> Agent:
    """A support agent behind guardrail, redactor, cache and authorizer. Scripted by default."""
    return Agent(
        "support",
        model=model or Scripted(_by_rule, repeat=True),
        instructions="You are a booking support agent. Use the tools, and answer briefly.",
        tools=[search_bookings, delete_booking],
        hooks=Hooks(
            run=[log(), guardrail(["hack", "exploit", "bypass"])],
            model=[log(), redact(), cache(), retry()],
            tool=[log(), authorize({"search_bookings": ["user", "admin"]})],
        ),
    )


def _by_rule(request: ModelRequest) -> str | ToolCall:
    last = request.messages[-1]
    for result in last.tool_results:
        if isinstance(result.value, str):
            return result.value
        return "Booking {id} is {trip} on {date}. The contact is {contact}.".format(**result.value)
    if not (id := re.search(r"\bBK\s*\d+", last.text, re.IGNORECASE)):
        return "I can look up or delete a booking. Give me its id, such as BK001."
    deleting = re.search("delete|cancel|remove", last.text, re.IGNORECASE)
    return ToolCall("delete_booking" if deleting else "search_bookings", {"booking_id": id[0]})
