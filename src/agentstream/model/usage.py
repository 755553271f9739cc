"""Token counts, and what they cost."""

from typing import Any

from agentstream.model.catalog import MILLION, ModelSpec
from agentstream.wire.json import Json

COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
WEB_SEARCH_USD = 0.01
# The prompt tokens above which every token of the request costs five times as much.
LONG_PROMPTS = {"claude-haiku-5-5": 100_000}
_LARGEST_COUNT = 1 << 48


def update_usage(usage: Json, reported: Any) -> None:
    """Take in a report. Counts are cumulative, so they replace the old ones; what is absent or null stays."""
    if not isinstance(reported, dict):
        return
    for key, value in reported.items():
        if key in COUNTS:
            if _is_count(value):
                usage[key] = int(value)
        elif key in ("cache_creation", "server_tool_use"):
            if isinstance(value, dict):
                usage[key] = usage.get(key, {}) | {name: int(n) for name, n in value.items() if _is_count(n)}
        elif value is not None:
            usage[key] = value


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _LARGEST_COUNT


def cost_usd(spec: ModelSpec, usage: Json) -> float:
    prices = spec.prices
    if prices is None:
        return 0.0
    fresh, written, read, output = map(usage.__getitem__, COUNTS)
    tokens: float = fresh * prices.input + output * prices.output
    if read:
        tokens += read * _or(prices.cache_read, prices.input * 0.1)
    if written:
        for_an_hour = min(written, usage.get("cache_creation", {}).get("ephemeral_1h_input_tokens", 0))
        tokens += for_an_hour * _or(prices.cache_write_1h, prices.input * 2)
        tokens += (written - for_an_hour) * _or(prices.cache_write, prices.input * 1.25)
    if spec.cost_basis != "caller":
        if fresh + written + read > LONG_PROMPTS.get(spec.canonical, _LARGEST_COUNT):
            tokens *= 5
        if usage.get("inference_geo") == "us":
            tokens *= 1.1
        if usage.get("speed") == "fast":
            tokens *= 2
    searches: int = usage.get("server_tool_use", {}).get("web_search_requests", 0)
    return tokens / MILLION + searches * WEB_SEARCH_USD


def _or(price: float | None, usual: float) -> float:
    return usual if price is None else price
