"""What the controller tells Prometheus. `docs/metrics.rst` lists the names."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector


class Metrics:
    """They outlast a term of leadership."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.leading = Gauge("gpuctl_controller_leading", "1 on the leader.", registry=registry)
        self.nodes = Gauge("gpuctl_nodes", "GpuNodes, by readiness.", ["ready"], registry=registry)
        self.suspicion = Gauge(
            "gpuctl_heartbeats_stalled", "1 while most Leases are late at once.", registry=registry
        )
        self.failed = Counter(
            "gpuctl_failed_pods", "Pods ended because they had no cards.", registry=registry
        )
        self.overuse_evictions = Counter(
            "gpuctl_overuse_evictions", "Pods evicted for overuse.", registry=registry
        )
        self.fault_evictions = Counter(
            "gpuctl_fault_evictions", "Pods evicted for a dead card.", registry=registry
        )
