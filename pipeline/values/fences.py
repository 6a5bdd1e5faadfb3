"""Finds the JSON in what a model wrote."""

import json
import re

_FENCE = re.compile(r"^[ \t]*```(?:json\w?)?|```[ \t\r]*$", re.IGNORECASE | re.MULTILINE)


def is_json(text: str) -> bool:
    """Whether the text is one JSON value."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def unfenced(text: str) -> str:
    """The JSON in a text's one code fence, or after its `</think>`. Any other text is unchanged.

    >>> unfenced('Here it is:\\n```json\\n{"seats": 2}\\n```')
    '{"seats": 2}'
    """
    if is_json(text):
        return text
    answer = text.split("</think>", 1)[-1].strip()
    pieces = _FENCE.split(answer)
    inside = pieces[1].strip() if len(pieces) == 3 else answer
    return inside if is_json(inside) else text
