"""For the Prometheus Operator: the PodMonitor with its token, and the alert rules."""

from collections.abc import Iterator
from importlib.resources import files

import yaml

from gpuctl.install.options import Options, resource
from gpuctl.install.rbac import METRICS_ROLE, binding
from gpuctl.objects.meta import Json

_NAME = "gpuctl-metrics"


def pod_monitor(options: Options) -> Iterator[Json]:
    """The token is one of its own, since it travels in the clear and to every GPU node."""
    if not options.pod_monitor:
        return
    yield resource("v1/ServiceAccount", _NAME, "metrics", options.namespace)
    yield binding(options, "metrics", _NAME, METRICS_ROLE)
    kind = "kubernetes.io/service-account-token"  # Kubernetes fills it in
    secret = resource("v1/Secret", _NAME, "metrics", options.namespace, type=kind)
    secret["metadata"]["annotations"] = {"kubernetes.io/service-account.name": _NAME}
    yield secret
    endpoint = {
        "port": "metrics",
        # The agent's `namespace`, `pod` and `container` labels name a tenant, not the agent.
        "honorLabels": True,
        "authorization": {"credentials": {"name": _NAME, "key": "token"}},
    }
    spec = {
        "selector": {"matchLabels": {"app.kubernetes.io/name": "gpuctl"}},
        "podMetricsEndpoints": [endpoint],
    }
    kind = "monitoring.coreos.com/v1/PodMonitor"
    monitor = resource(kind, "gpuctl", "metrics", options.namespace, spec=spec)
    monitor["metadata"]["labels"] |= options.pod_monitor_labels
    yield monitor


def prometheus_rule(options: Options) -> Iterator[Json]:
    if not options.prometheus_rule:
        return
    spec = yaml.safe_load((files(__package__) / "alerts.yaml").read_bytes())
    kind = "monitoring.coreos.com/v1/PrometheusRule"
    rule = resource(kind, "gpuctl", "metrics", options.namespace, spec=spec)
    rule["metadata"]["labels"] |= options.prometheus_rule_labels
    yield rule
