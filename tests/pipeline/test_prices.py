import pytest

from pipeline import Usage, cost

pytest.importorskip("genai_prices")


def test_cache_reads_and_writes_have_their_own_rates():
    usage = Usage(10_000, 1000, cached_tokens=2000, cache_write_tokens=3000)
    expected = (5000 * 3 + 2000 * 0.3 + 3000 * 3.75 + 1000 * 15) / 1e6
    assert cost(usage, "claude-sonnet-4-5-20250929") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("written", "plain"),
    [("models/gemini-2.5-flash", "gemini-2.5-flash"), ("openai/gpt-4o", "gpt-4o"), ("GPT-4o",) * 2],
)
def test_a_name_is_found_as_providers_write_it(written, plain):
    assert cost(Usage(100, 10), written) == cost(Usage(100, 10), plain.lower()) > 0


def test_the_address_picks_the_seller():
    usage, name = Usage(100, 10), "llama-3.3-70b-versatile"
    assert cost(usage, name, base_url="https://api.groq.com/openai/v1") > 0
    assert cost(usage, "gpt-4o", base_url="http://127.0.0.1:1/v1") == cost(usage, "gpt-4o")
    assert cost(usage, "us.anthropic.claude-sonnet-4-5-20250929-v1:0") > 0


@pytest.mark.parametrize("name", ["", "my-model", "gpt-99", "llama3.2", "mistral-ocr-latest"])
def test_an_unknown_price_is_not_zero(name):
    assert cost(Usage(100, 10), name) is None


def test_cached_tokens_that_a_server_left_out_of_the_input_are_priced():
    assert cost(Usage(0, 1, 500), "gpt-4o") == cost(Usage(500, 1, 500), "gpt-4o")
