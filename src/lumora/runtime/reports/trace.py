"""Workers' timelines in Chrome's trace event format, which Perfetto opens."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lumora.compiler.backend import Span
from lumora.runtime.reports.report import Report


def idle_share(spans: Sequence[Span]) -> float:
    """Of all workers' time between the first span and the last, the part not spent on tiles."""
    duration = max(span.end for span in spans) - min(span.start for span in spans)
    busy = sum(span.end - span.start for span in spans if not span.is_waiting)
    return 1 - busy / (duration * len({span.worker for span in spans})) if duration else 0.0


def chrome_trace(timelines: Mapping[str, Sequence[Span]], reports: Mapping[str, Report]) -> str:
    """Each program is a process that starts at time zero, and each of its workers a thread."""
    workers = 1 + max(span.worker for spans in timelines.values() for span in spans)
    events: list[dict[str, Any]] = []
    for process, (program, spans) in enumerate(timelines.items(), 1):
        events.append(
            {"ph": "M", "name": "process_name", "pid": process, "args": {"name": program}}
        )
        # As in a system's own trace, no two threads or processes share a number.
        first_thread = len(timelines) + 1 + (process - 1) * workers
        for worker, event in _events(spans, _phase_names(reports[program])):
            events.append(event | {"pid": process, "tid": first_thread + worker})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}, separators=(",", ":"))


def _phase_names(report: Report) -> list[str]:
    return [k.name + " merge" * bool(phase) for k in report.kernels for phase in range(k.phases)]


def _events(spans: Sequence[Span], names: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for worker in sorted({span.worker for span in spans}):
        yield worker, {"ph": "M", "name": "thread_name", "args": {"name": f"worker {worker}"}}
    origin = min(span.start for span in spans)
    for span in spans:
        name = names[span.kernel]
        label = {"name": "waiting", "args": {"for": name}} if span.is_waiting else {"name": name}
        microseconds = {"ts": (span.start - origin) / 1000, "dur": (span.end - span.start) / 1000}
        yield span.worker, {"ph": "X", **label, **microseconds}


trace = chrome_trace
