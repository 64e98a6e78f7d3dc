"""An SVG of Lumora, its fastest peer and the machine's limit, from `language_model.py --json`."""

import argparse
import json
import re
import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness import Row

BARS = {"Lumora": ("Lumora", "#2563eb"), "Fastest": ("Fastest peer", "#6b7280")}
BAR_WIDTH = 0.38
PEER = re.compile(r"(.*?)(?: GenAI)? \d")  # Its name comes before its version.
WIDTHS = {"16": "16 bits", "q8": "8 bits", "q4": "4 bits"}
# Text stays text, and the same figures give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "lumora", "font.family": "sans-serif"}


def draw_case(axes: Axes, case: str, rows: list[Row]) -> None:
    for shift, (side, (label, colour)) in zip((-0.5, 0.5), BARS.items(), strict=True):
        places = [place + shift * BAR_WIDTH for place in range(len(rows))]
        rates = [row[f"{side}, tokens/s"] for row in rows]
        bars = axes.bar(places, rates, BAR_WIDTH, color=colour, label=label)
        axes.bar_label(bars, fmt="{:,.0f}", fontsize=8, padding=-11, color="white")
    for place, row in enumerate(rows):
        limit, ends = row["Limit, tokens/s"], (place - BAR_WIDTH, place + BAR_WIDTH)
        axes.hlines(limit, *ends, color="#111827", linestyle="--", label="Machine's limit")
    ticks = [
        f"{WIDTHS[row['Width']]}: {row['Fastest, ratio']:.2f}x\n{PEER.match(row['Fastest'])[1]}"
        for row in rows
    ]
    axes.set_xticks(range(len(rows)), ticks, fontsize=9)
    axes.set_title(case, fontsize=10)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def draw(result: dict) -> Figure:
    (title, rows), _ = result["tables"].items()
    cases = list(dict.fromkeys(row["Case"] for row in rows))
    figure = Figure(figsize=(max(8, 3.3 * len(cases)), 3.8), layout="constrained")
    panels, legend = figure.subplots(1, len(cases), squeeze=False)[0], {}
    for axes, case in zip(panels, cases, strict=True):
        draw_case(axes, case, [row for row in rows if row["Case"] == case])
        handles, labels = axes.get_legend_handles_labels()
        legend |= zip(labels, handles, strict=True)
    panels[0].set_ylabel("tokens/s")
    machine = f"{result['processor']}, {result['options']['threads']} threads"
    figure.suptitle(f"{title}\n{machine}", fontsize=10)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that language_model.py printed")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()

    with matplotlib.rc_context(STYLE):
        try:
            figure = draw(json.loads(args.results.read_bytes()))
        except (OSError, ValueError, KeyError) as error:
            sys.exit(f"cannot chart {args.results} ({error!r}): use language_model.py --json")
        figure.savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
