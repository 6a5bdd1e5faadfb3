"""Tokens spent."""

from typing import Any, Self

from attrs import frozen


@frozen
class Usage:
    """Real spend. Output includes thinking. Input includes the tokens that were read from the
    provider's cache (`cached_tokens`) and those written to it (`cache_write_tokens`)."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )

    def beyond(self, other: "Usage") -> "Usage":
        """By how much each count is over the other's."""
        return Usage(
            max(self.input_tokens - other.input_tokens, 0),
            max(self.output_tokens - other.output_tokens, 0),
            max(self.cached_tokens - other.cached_tokens, 0),
            max(self.cache_write_tokens - other.cache_write_tokens, 0),
        )


NO_USAGE = Usage()


class ModelName(str):
    """The name of the model that answered, as a meter is told it.

    `asked` is the name that it was called by, and `model` the object, if that is known.
    """

    __slots__ = ("asked", "model")
    asked: str
    model: Any

    def __new__(cls, name: str, asked: str = "", model: Any = None) -> Self:
        self = super().__new__(cls, name or asked)
        self.asked, self.model = asked or name, model
        return self
