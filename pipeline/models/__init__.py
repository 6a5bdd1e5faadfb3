"""Models: the innermost handlers. No SDK is imported until its model is."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.models.anthropic import Anthropic
    from pipeline.models.gemini import Gemini
    from pipeline.models.local import Local
    from pipeline.models.openai import OpenAIChat, OpenAIResponses

__all__ = ["Anthropic", "Gemini", "Local", "OpenAIChat", "OpenAIResponses"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "openai" if name.startswith("OpenAI") else name.lower()
    return getattr(import_module(f"{__name__}.{module}"), name)
