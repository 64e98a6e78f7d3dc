"""Workers' timelines in Chrome's trace event format, which Perfetto opens."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lumora.compiler.backend import Span
from lumora.runtime.reports.report import Report


def idle_share(spans: Sequence[Span]) -> float:
    """The share of all workers' time, from the first span to the last, not spent on tiles."""
    duration = max(span.end for span in spans) - min(span.start for span in spans)
    busy = sum(span.end - span.start for span in spans if not span.is_waiting)
    return 1 - busy / (duration * len({span.worker for span in spans})) if duration else 0.0


def chrome_trace(timelines: Mapping[str, Sequence[Span]], reports: Mapping[str, Report]) -> str:
    """JSON in which each program is a process that starts at time zero, and a worker a thread."""
    workers = 1 + max(span.worker for spans in timelines.values() for span in spans)
    events: list[dict[str, Any]] = []
    for pid, (program, spans) in enumerate(timelines.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": program}})
        # As in an operating system's trace, no two threads or processes share a number.
        first_tid = len(timelines) + 1 + (pid - 1) * workers
        for worker, event in _worker_events(spans, reports[program]):
            events.append(event | {"pid": pid, "tid": first_tid + worker})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}, separators=(",", ":"))


def _worker_events(spans: Sequence[Span], report: Report) -> Iterator[tuple[int, dict[str, Any]]]:
    for worker in sorted({span.worker for span in spans}):
        yield worker, {"ph": "M", "name": "thread_name", "args": {"name": f"worker {worker}"}}
    # The second phase of a split-K kernel merges its partial results.
    names = [f"{k.name} merge" if i else k.name for k in report.kernels for i in range(k.phases)]
    origin = min(span.start for span in spans)
    for span in spans:
        name = names[span.kernel]
        label = {"name": "waiting", "args": {"for": name}} if span.is_waiting else {"name": name}
        microseconds = {"ts": (span.start - origin) / 1000, "dur": (span.end - span.start) / 1000}
        yield span.worker, {"ph": "X", **label, **microseconds}
