"""What `/metrics` shows. No label comes from a caller, so their number is bounded."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from lumora.serve.deployments import Deployments

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_DOUBLING = tuple(2**n for n in range(11))


def _gauge(name: str) -> Any:
    return lambda runner: runner.gauges.get(name, 0) if runner.state == "running" else 0


class _Workers(Collector):
    def __init__(self, deployments: Deployments) -> None:
        self._deployments = deployments

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, meaning, value in (
            ("workers", "Running workers", lambda x: x.workers),
            ("worker_starts", "Workers started for the live version", lambda x: x.starts),
            ("queued_requests", "Requests admitted and not yet answered", lambda x: x.pending),
            ("memory_bytes", "Memory counted against the budget", lambda x: x.memory),
            ("used_pages", "Pages of the KV cache that requests hold", _gauge("used_pages")),
            ("cached_pages", "Free pages that keep a prefix", _gauge("cached_pages")),
            ("empty_pages", "Free pages that keep nothing", _gauge("empty_pages")),
            ("preemptions", "Times that a request gave up its pages", _gauge("preemptions")),
        ):
            family = GaugeMetricFamily(f"lumora_{name}", meaning, labels=["deployment"])
            for label, deployment in self._deployments.by_name.items():
                family.add_metric([label], value(deployment.runner))
            yield family


class Metrics:
    def __init__(self, deployments: Deployments) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_Workers(deployments))
        ProcessCollector(registry=self.registry)
        self._requests = self._new(Counter, "requests", "Requests, by HTTP status", "status")
        self._waits = self._new(Histogram, "request_seconds", "Whole requests", buckets=_SECONDS)
        self._used = {
            "seconds": self._new(Counter, "execution_seconds", "Time for which the graph ran"),
            "input_tokens": self._new(Counter, "input_tokens", "Tokens of prompts"),
            "output_tokens": self._new(Counter, "output_tokens", "Tokens of answers"),
        }
        self._observed = {
            "batch": self._new(Histogram, "batch_size", "Requests run at once", buckets=_DOUBLING),
            "first_token": self._new(
                Histogram, "time_to_first_token_seconds", "With any start", buckets=_SECONDS
            ),
            "token_rate": self._new(
                Histogram, "tokens_per_second", "Of a request, after the first", buckets=_DOUBLING
            ),
        }

    def note_answer(self, deployment: str, status: int, seconds: float) -> None:
        self._requests.labels(deployment, status).inc()
        if status == 200:
            self._waits.labels(deployment).observe(seconds)

    def note_work(self, deployment: str, fields: dict[str, Any]) -> None:
        for name, value in fields["used"].items():
            self._used[name].labels(deployment).inc(value)
        for name, value in fields.get("observed", {}).items():
            self._observed[name].labels(deployment).observe(value)

    def _new(self, kind: Any, name: str, meaning: str, *labels: str, **more: Any) -> Any:
        labels = ("deployment", *labels)
        return kind(f"lumora_{name}", meaning, labels, registry=self.registry, **more)
