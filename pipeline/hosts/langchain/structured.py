"""A `response_format`, which layers see as an `output_schema` and an answer in JSON text."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from attrs import evolve
from langchain.agents.structured_output import OutputToolBinding, ProviderStrategy, ToolStrategy

from pipeline import Message, ModelError
from pipeline.hosts.translation import spelled_out


class Format:
    """`specs` describe the kinds of answer that a request accepts. Plain text has none."""

    def __init__(self, wanted: Any) -> None:
        self.specs: list[Any] = []
        if isinstance(wanted, ProviderStrategy):
            self.specs = [wanted.schema_spec]
        elif wanted is not None:
            strategy = wanted if isinstance(wanted, ToolStrategy) else ToolStrategy(wanted.schema)
            self.specs = strategy.schema_specs

    @property
    def schema(self) -> Mapping[str, Any] | None:
        """The request's `output_schema`."""
        schemas = [spec.json_schema for spec in self.specs]
        return {"anyOf": schemas} if schemas[1:] else next(iter(schemas), None)

    def spelled_out(self, message: Message) -> Message:
        """A structured answer that came as a tool call, as text. Any other message is as it was."""
        spelled = spelled_out(message, {spec.name for spec in self.specs})
        if spelled is message:
            return message
        # The answer stays text here, so it must not be written as its call's block.
        return evolve(
            spelled, parts=[str(it) if isinstance(it, str) else it for it in spelled.parts]
        )

    def parsed(self, text: str, called: Collection[str]) -> Any:
        """The `structured_response` in a text: of the kind that the model `called`, if it did."""
        for spec in [spec for spec in self.specs if spec.name in called] or self.specs:
            with suppress(ValueError):
                return OutputToolBinding.from_schema_spec(spec).parse(json.loads(text))
        raise ModelError("The answer that left the model stack does not fit the `response_format`.")
