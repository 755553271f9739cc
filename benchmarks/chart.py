"""Draw the figures of engine.py as an SVG: python benchmarks/chart.py FIGURES.json > docs/images/benchmarks.svg"""

import json
import math
import sys
from html import escape
from pathlib import Path

TITLES = {
    "cold": "Cold start, ms",
    "warm": "Warm query, ms",
    "turn": "Tool turn, ms",
    "delta": "Streamed delta, µs",
    "fleet_cpu": "CPU for each agent, ms",
    "fleet_mem": "Memory for each agent, MB",
}
WIDTH, ROW, LABEL, TRACK = 300, 20, 92, 150


def panel(title, figures):
    """Dots on a log scale, since the figures span orders of magnitude."""
    low, high = math.log(min(figures.values())), math.log(max(figures.values()))
    yield f'<text y="14" font-weight="600">{title}</text>'
    for row, (label, value) in enumerate(sorted(figures.items(), key=lambda item: item[1])):
        x, y = LABEL + TRACK * (math.log(value) - low) / (high - low), 36 + ROW * row
        color = "#0969da" if label == "agentstream" else "#59636e"
        shown = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        yield f'<g fill="{color}"><text y="{y + 4}">{escape(label)}</text>'
        yield f'<path d="M{LABEL} {y}H{x:.0f}" stroke="#d1d9e0"/><circle cx="{x:.0f}" cy="{y}" r="4"/>'
        yield f'<text x="{x + 9:.0f}" y="{y + 4}">{shown}</text></g>'


def main():
    figures = json.loads(Path(sys.argv[1]).read_text())
    height = 46 + ROW * max(map(len, figures.values()))
    box = f"0 0 {3 * WIDTH + 20} {2 * height + 40}"
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" font-family="sans-serif" font-size="12">')
    print('<rect width="100%" height="100%" fill="white"/>')
    for index, (name, title) in enumerate(TITLES.items()):
        print(f'<g transform="translate({16 + WIDTH * (index % 3)} {12 + height * (index // 3)})">')
        print(*panel(title, figures[name]), "</g>", sep="\n")
    print(f'<text x="16" y="{2 * height + 26}" fill="#59636e">Log scales. Lower is better.</text></svg>')


if __name__ == "__main__":
    main()
