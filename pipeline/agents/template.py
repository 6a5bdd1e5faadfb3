"""`{key}` and `{key?}` in instructions."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from pipeline.values.failures import InvalidInput
from pipeline.values.frozen import as_text

# `{{doubled}}` comes first so that it is matched whole, and left alone.
_PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}|\{((?:app:|user:|temp:)?[^\W\d]\w*)(\?)?\}")


def render(template: str, state: Mapping[str, Any]) -> str:
    """Fill in state values in one pass, so that braces inside a value stay text."""
    return _PLACEHOLDER.sub(partial(_fill, state), template) if "{" in template else template


def _fill(state: Mapping[str, Any], match: re.Match[str]) -> str:
    key, optional = match.groups()
    if key is None:
        return match[0]
    if key in state:
        return "" if state[key] is None else as_text(state[key])
    if optional:
        return ""
    raise InvalidInput(
        f"The instructions use {{{key}}}, which is not in the state. Pass it in `state=`, or "
        f"write {{{key}?}} if it is optional."
    )
