"""Reports as one HTML page that needs nothing from outside."""

from __future__ import annotations

from collections.abc import Mapping
from math import log
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jinja2 import Environment, StrictUndefined

from lumora.runtime.reports import diagram, text

if TYPE_CHECKING:
    from lumora.runtime.reports.report import KernelReport, Report

_SLOWEST = 4  # Times the best. Slower candidates are drawn at the top of the chart.


class Point(NamedTuple):
    """Positions run from 0 to 1: `x` along the trials, and `y` up a logarithmic scale of time."""

    x: float
    y: float | None  # None for a candidate that was dropped.
    best: float


class Progress(NamedTuple):
    points: list[Point]
    least: float
    most: float


def progress(kernel: KernelReport) -> Progress | None:
    times = [seconds for seconds in kernel.tried if seconds]
    if len(kernel.tried) < 2 or not times:
        return None
    least = min(times)
    most = min(max(*times, 1.1 * least), _SLOWEST * least)
    points, best = [], 1.0
    for i, seconds in enumerate(kernel.tried):
        height = min(log(seconds / least) / log(most / least), 1) if seconds else None
        best = best if height is None else min(best, height)
        points.append(Point(i / (len(kernel.tried) - 1), height, best))
    return Progress(points, least, most)


def page(title: str, reports: Mapping[str, Report]) -> str:
    """A section for each of `reports`, under its name."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    return template.render(
        title=title, reports=reports, text=text, diagram=diagram, progress=progress
    )
