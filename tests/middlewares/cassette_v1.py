"""The program that recorded `cassette_v1.json`, on hookstack 0.1.0."""

from typing import Annotated

from pydantic import BaseModel, Field

from middlewares import cassette, redact
from pipeline import Agent, Hooks, Runner


class Seat(BaseModel):
    """A place on a flight."""

    row: int = Field(description="From the front.")
    description: str = ""


def book(flight: str, seats: Annotated[int, "How many"], near: Seat | None = None, meal="any"):
    """Book a flight.

    It is charged at once.

    Args:
        flight: Its number.
        seats: At most
            nine.

    Returns:
        The booking.

    Note:
        Ask first.
    """
    return {"flight": flight, "seats": seats, "meal": meal}


def price(flight: str) -> int:
    """Price a flight.

    :param flight: Its number.
    :returns: Euros.
    """
    return 90


async def converse(model, path, tools=(book, price)):
    seating = Agent("seating", model=model, description="Picks seats.", output_type=Seat)
    desk = Agent("desk", model=model, instructions="Help.", tools=tools, handoffs=[seating])
    runner = Runner(desk, hooks=Hooks(model=[redact(), cassette(path)]))
    ids = {"user_id": "u", "session_id": "s"}
    return [await runner.run(text, **ids) for text in ("Book for bob@example.com", "A seat?")]
