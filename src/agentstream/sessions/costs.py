"""A session's running totals, kept in `cost-state` entries of which the last one counts."""

import os
import time

from agentstream.sessions.jsonl import WINDOW, parse_lines
from agentstream.wire.ids import new_id
from agentstream.wire.json import Json

COST_STATE = "cost-state"


def cost_state(session_id: str, cost_usd: float, model_usage: Json) -> Json:
    """Claude Code takes up the totals only if its other counters are there too."""
    return {
        "type": COST_STATE,
        "sessionId": session_id,
        "totalCostUSD": cost_usd,
        "totalAPIDuration": 0,
        "totalAPIDurationWithoutRetries": 0,
        "totalToolDuration": 0,
        "totalLinesAdded": 0,
        "totalLinesRemoved": 0,
        "totalDuration": 0,
        "startTime": time.time_ns() // 1_000_000,
        "modelUsage": model_usage,
        "uuid": new_id(),
    }


def last_totals(entries: list[Json]) -> tuple[float, dict[str, Json]] | None:
    for entry in reversed(entries):
        if entry.get("type") == COST_STATE and isinstance(cost := entry.get("totalCostUSD"), int | float):
            usage = entry.get("modelUsage")
            models = usage.items() if isinstance(usage, dict) else ()
            return float(cost), {model: dict(used) for model, used in models if isinstance(used, dict)}
    return None


def session_cost(path: str) -> float | None:
    """What a session has cost, in USD, or None if its transcript does not say. It reads from the end."""
    with open(path, "rb") as file:
        size, window = file.seek(0, os.SEEK_END), WINDOW // 16
        while True:
            file.seek(max(0, size - window))
            lines = [line for line in file.read().split(b"\n") if b'"totalCostUSD"' in line]
            if totals := last_totals(parse_lines(b"\n".join(lines))):
                return totals[0]
            if window >= size:
                return None
            window *= 8
