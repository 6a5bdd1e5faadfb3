"""Which provider has which settings and tools. A request may hold several providers' at once."""

import logging
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from pipeline.values.failures import ModelError
from pipeline.values.frozen import thaw

logger = logging.getLogger("pipeline.models")

_POSTED = """
    extra_body extra_headers extra_query metadata service_tier temperature tool_choice top_p
"""
_OPENAI = f"""{_POSTED}
    moderation parallel_tool_calls prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier store top_logprobs user
"""
_NAMES = {
    "chat": f"""{_OPENAI}
        audio frequency_penalty logit_bias logprobs modalities n prediction presence_penalty
        reasoning_effort response_format seed stop stream_options verbosity web_search_options
    """,
    "responses": f"""{_OPENAI}
        background context_management conversation include max_tool_calls previous_response_id
        prompt reasoning text truncation
    """,
    "anthropic": f"""{_POSTED}
        cache_control container context_management inference_geo mcp_servers output_config speed
        stop_sequences thinking top_k
    """,
    "gemini": """
        audio_timestamp audio_transcription_config automatic_continuation
        automatic_function_calling cached_content candidate_count enable_enhanced_civic_answers
        generation_output_config http_options image_config labels media_resolution
        model_armor_config model_selection_config response_json_schema response_logprobs
        response_mime_type response_modalities response_schema routing_config safety_settings
        speech_config thinking_config tool_config
    """,
    "transformers": """
        bad_words_ids do_sample length_penalty min_new_tokens min_p no_repeat_ngram_size num_beams
        repetition_penalty stop_strings typical_p
    """,
}
# A model also takes whatever its installed SDK has.
SETTINGS = {format: frozenset(names.split()) for format, names in _NAMES.items()}
_ANY = frozenset().union(*SETTINGS.values())
_CAPS = {"max_output_tokens", "max_completion_tokens", "max_new_tokens", "max_tokens"}


def snake_case(name: str) -> str:
    """A setting's name, however it was written."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def own_settings(settings: Mapping[str, Any], known: Collection[str], cap: str) -> dict[str, Any]:
    """The settings that a provider knows. Another provider's are left out, and the rest refused.

    A cap on output is never left out: any provider's name for it becomes `cap`.
    """
    own: dict[str, Any] = {}
    for written, value in settings.items():
        name = snake_case(written)
        if name in _CAPS:
            if value is not None and (name == cap or cap not in own):
                own[cap] = value
        elif name in known:
            own[name] = thaw(value)
        elif name in _ANY:
            _left_out(f"setting {name!r}")
        else:
            close = get_close_matches(name, sorted({*known, *_CAPS}), 1)
            cure = f"Did you mean {close[0]!r}?" if close else "Remove it."
            if "extra_body" in known:
                cure += " A server's own settings go in the setting `extra_body`."
            raise ModelError(f"No provider has the setting {written!r}. {cure}")
    return own


def known_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that some provider has. A framework's request may hold its own beside them."""
    known = _ANY | _CAPS
    return {name: value for name, value in settings.items() if snake_case(name) in known}


def own_tools(specs: Collection[Mapping[str, Any]], maker: str) -> list[Mapping[str, Any]]:
    """The `provider_tools` that are written as "gemini", "anthropic" or "openai" writes them."""
    own = []
    for spec in specs:
        if _maker(spec) == maker:
            own.append(spec)
        else:
            _left_out(f"tool {spec.get('type') or next(iter(spec), '')!r}")
    return own


def _maker(spec: Mapping[str, Any]) -> str:
    if "input_schema" in spec or re.search(r"_\d{8}$|toolset", str(spec.get("type"))):
        return "anthropic"
    return "openai" if "type" in spec else "gemini"


@lru_cache(256)
def _left_out(what: str) -> None:
    logger.warning("The %s was left out for a model whose provider does not have it.", what)
