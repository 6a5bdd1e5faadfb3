"""What a model call costs, by the list prices in `genai-prices`, which works offline."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

from pipeline.values import clock
from pipeline.values.usage import ModelName, Usage


def cost(usage: Usage, model: str, *, base_url: str = "") -> float | None:
    """The price in US dollars of one call to `model`, cache reads and writes included.

    It is `None` if the price is not known, or `hookstack[prices]` is not installed. A long prompt
    can have a higher rate, so add up the costs of calls, not their usages. `base_url` picks the
    seller of a model that several offer. A meter's `ModelName` brings its own.
    """
    if not _installed():
        return None
    names = [str(model)]
    if isinstance(model, ModelName):
        base_url = base_url or str(getattr(model.model, "base_url", "") or "")
        names.append(model.asked)  # A provider may answer under a name that is not listed yet.
    minute = clock.now() // 60 * 60
    prices = (_listed(usage, name, base_url, minute) for name in names)
    return next((price for price in prices if price is not None), None)


@lru_cache(256)  # The library is slow, and several layers may price one call.
def _listed(usage: Usage, model: str, base_url: str, time: float) -> float | None:
    import genai_prices

    tokens = genai_prices.Usage(
        # Some servers leave the cached tokens out of the input.
        input_tokens=max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens),
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    when = datetime.fromtimestamp(time, UTC)
    for name, seller in _listings(model, base_url):
        with suppress(LookupError, ValueError):
            price = genai_prices.calc_price(
                tokens, name, genai_request_timestamp=when, **seller
            ).total_price
            # The list also holds models that it has no price per token for.
            if price or not usage.total_tokens or name.endswith(":free"):
                return float(price)
    return None


@cache
def _installed() -> bool:
    return find_spec("genai_prices") is not None


def _listings(model: str, base_url: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The names and sellers under which a model may be listed, the likeliest first."""
    if base_url:
        yield model, {"provider_api_url": base_url}
    yield model, {}
    if "/" in model:  # As in "openai/gpt-4o" or "models/gemini-2.5-flash".
        yield model, {"provider_id": "openrouter"}
        yield model.rpartition("/")[2], {}
    elif "." in model:  # As in "us.anthropic.claude-sonnet-4-5-20250929-v1:0".
        yield model, {"provider_id": "aws"}
