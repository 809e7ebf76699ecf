"""The service's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class ServiceMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, labels, namespace="fraudflow", registry=registry)

        def create_gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(name, description, labels, namespace="fraudflow", registry=registry)

        self.request_seconds = Histogram(
            "fraudflow_request_seconds",
            "Time to answer a request.",
            ("path", "status"),
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.events = create_counter("events", "Scored events, without retries.", "decision")
        self.late_events = create_counter("late_events", "Events older than an earlier one.")
        self.duplicate_events = create_counter("duplicate_events", "Retries of a logged event.")
        self.labels = create_counter("labels", "Posted labels.", "result")
        self.background_errors = create_counter("background_errors", "Failed steps.", "step")
        self.model = create_gauge("model_info", "The model in each role.", "role", "version")
        self.history_end = create_gauge(
            "history_end_timestamp_seconds", "Time of the last row that was read from the source."
        )
