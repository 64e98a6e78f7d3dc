"""The Prometheus metrics at `/metrics`. Clients choose no label, so the series are bounded."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from lumora.serve.deployment import Deployment
from lumora.serve.manager import DeploymentManager

_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_POWER_OF_TWO_BUCKETS = tuple(2**n for n in range(11))
_GAUGES = {
    "workers": "Running workers",
    "worker_starts": "Workers started for the live version",
    "queued_requests": "Requests admitted and not yet answered",
    "memory_bytes": "Memory counted against the budget",
    "used_pages": "KV cache pages in use by requests",
    "cached_pages": "Free KV cache pages that hold a cached prefix",
    "empty_pages": "Free KV cache pages that hold nothing",
    "preemptions": "Times that a request was preempted to free its pages",
}
# By their keys in a worker's `usage`.
_COUNTERS = {
    "seconds": ("execution_seconds", "Time spent running the model"),
    "input_tokens": ("input_tokens", "Prompt tokens"),
    "output_tokens": ("output_tokens", "Generated tokens"),
}
_HISTOGRAMS = {
    "request_seconds": ("Latency of successful requests", _SECONDS_BUCKETS),
    "batch_size": ("Requests in a batch", _POWER_OF_TWO_BUCKETS),
    "time_to_first_token_seconds": ("Includes any start of a worker", _SECONDS_BUCKETS),
    "tokens_per_second": ("Decode rate of a request", _POWER_OF_TWO_BUCKETS),
}


class ServerMetrics(Collector):
    def __init__(self, deployments: DeploymentManager) -> None:
        self._deployments, self.registry = deployments, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        labels, registry = ["deployment"], self.registry
        self._requests = Counter(
            "lumora_requests", "Requests, by HTTP status", [*labels, "status"], registry=registry
        )
        self._counters = {
            key: Counter(f"lumora_{name}", text, labels, registry=registry)
            for key, (name, text) in _COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(f"lumora_{name}", text, labels, registry=registry, buckets=buckets)
            for name, (text, buckets) in _HISTOGRAMS.items()
        }

    def record_response(self, name: str, status: int, seconds: float) -> None:
        self._requests.labels(name, status).inc()
        if status == 200:
            self._histograms["request_seconds"].labels(name).observe(seconds)

    def record_work(self, name: str, usage: dict[str, float], observed: dict[str, float]) -> None:
        for key, value in usage.items():
            self._counters[key].labels(name).inc(value)
        for histogram, value in observed.items():
            self._histograms[histogram].labels(name).observe(value)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Read the gauges. Prometheus calls this for each scrape."""
        values = {name: _gauge_values(found) for name, found in self._deployments.by_name.items()}
        for gauge, text in _GAUGES.items():
            family = GaugeMetricFamily(f"lumora_{gauge}", text, labels=["deployment"])
            for name in values:
                family.add_metric([name], values[name].get(gauge, 0))
            yield family


def _gauge_values(deployment: Deployment) -> dict[str, int]:
    return {
        "workers": deployment.replicas,
        "worker_starts": deployment.worker_starts,
        "queued_requests": deployment.in_flight,
        "memory_bytes": deployment.memory_bytes,
        **(deployment.gauges if deployment.state == "running" else {}),
    }
