"""Models: the innermost handlers. No SDK is imported until its model is."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.models.gemini import Gemini
    from pipeline.models.local import Local
    from pipeline.models.openai_chat import OpenAIChat

__all__ = ["Gemini", "Local", "OpenAIChat"]

_MODULES = {"Gemini": "gemini", "Local": "local", "OpenAIChat": "openai_chat"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
