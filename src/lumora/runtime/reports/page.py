"""Filling in `page.html`: reports as one HTML page with no scripts or external resources."""

from collections.abc import Mapping, Sequence
from math import log
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from lumora.runtime.reports import diagram, kernel_report
from lumora.runtime.reports.kernel_report import KernelReport

_MAX_SLOWDOWN = 4  # A candidate over this many times the best time is drawn at the chart's top.


class SearchChart(NamedTuple):
    """Each candidate's time as a height: 0 is `fastest` and 1 is `slowest`, on a log scale."""

    heights: list[float | None]  # None for a candidate that was dropped.
    best_so_far: list[float]
    fastest: float
    slowest: float


def render(title: str, sections: Sequence[Mapping[str, Any]]) -> str:
    """Each section has a report's `name`, `summary`, `graph` and `kernels`."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    helpers = {"text": kernel_report, "diagram": diagram, "search_chart": _search_chart}
    return template.render(title=title, sections=sections, **helpers)


def _search_chart(kernel: KernelReport) -> SearchChart | None:
    times = [seconds for seconds in kernel.tried if seconds]
    if len(kernel.tried) < 2 or not times:
        return None
    fastest = min(times)
    # The scale spans at least a tenth, so that noise does not fill the chart.
    slowest = min(max(*times, 1.1 * fastest), _MAX_SLOWDOWN * fastest)
    chart, best = SearchChart([], [], fastest, slowest), 1.0
    for seconds in kernel.tried:
        height = min(log(seconds / fastest) / log(slowest / fastest), 1) if seconds else None
        best = best if height is None else min(best, height)
        chart.heights.append(height)
        chart.best_so_far.append(best)
    return chart
