"""What may differ between two installations."""

import re
from dataclasses import dataclass, field

from gpuctl.config.addresses import split_address
from gpuctl.config.agent import AgentSettings
from gpuctl.config.load import build
from gpuctl.config.serve import ServeSettings
from gpuctl.errors import InputError
from gpuctl.install.versions import ASSUMED_VERSION, FINE_GRAINED_MINOR, release_of
from gpuctl.objects import names
from gpuctl.objects.installation import labels_of
from gpuctl.objects.meta import Json
from gpuctl.objects.resource_claims import DRA
from gpuctl.text import quoted

METRICS_PORT = 8879
SERVICE_PORTS = {"webhook": 9443, "usage": 9444}
"""These stay the same wherever the pods listen."""
# On a control-plane node, the cluster's own scheduler has the usual port.
SCHEDULER_PORT, SCHEDULER_HOST_PORT = 10259, 8877

SUBDOMAIN = "[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"

# In an image that holds gpuctl as one file, that file unpacks itself into /tmp.
_SCRATCH = {"ephemeral-storage": "256Mi"}
RESOURCES: dict[str, Json] = {
    "serve": {"requests": {"cpu": "200m", "memory": "256Mi"} | _SCRATCH},
    "kube-scheduler": {"requests": {"cpu": "100m", "memory": "128Mi"}},
    "controller": {"requests": {"cpu": "50m", "memory": "128Mi"} | _SCRATCH},
    "agent": {"requests": {"cpu": "50m", "memory": "192Mi"} | _SCRATCH},
}
"""By container. There is no limit: the need grows with the cluster, and a kill is an outage."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """One installation. The Helm chart has a value for each field."""

    image: str
    namespace: str = names.NAMESPACE
    scheduler_version: str = f"v{ASSUMED_VERSION}"
    oldest_kubelet: str = ""
    """Empty if all are as new as the scheduler."""
    scheduler_image: str = ""
    runtime_class: str = ""
    tls_secret: str = ""
    """A Secret that the operator supplies. Without one, gpuctl keeps its own."""
    hide_gpus: bool = True
    host_network: bool = False
    replicas: int = 2
    pull_secrets: tuple[str, ...] = ()
    tolerations: tuple[Json, ...] = ()
    node_selector: dict[str, str] = field(default_factory=dict)
    """Like the tolerations, for the scheduler and the controller."""
    affinity: Json = field(default_factory=dict)
    """For those two as well. Its `podAntiAffinity` replaces the one that keeps replicas apart."""
    pod_annotations: dict[str, str] = field(default_factory=dict)
    agent_node_selector: dict[str, str] = field(default_factory=dict)
    resources: dict[str, Json] = field(default_factory=lambda: RESOURCES)
    pod_monitor: bool = False
    pod_monitor_labels: dict[str, str] = field(default_factory=dict)
    prometheus_rule: bool = False
    prometheus_rule_labels: dict[str, str] = field(default_factory=dict)
    settings: Json = field(default_factory=dict)
    """The settings that differ from their defaults."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", self.namespace):
            raise InputError(
                f"--namespace is {quoted(self.namespace)}; use lower-case letters, digits and -"
            )
        images = {"--image": self.image, "--scheduler-image": self.scheduler_image or "usual"}
        for flag, image in images.items():
            if not re.fullmatch(r"\S+", image):
                raise InputError(f"{flag} is {quoted(image)}; write REPOSITORY:TAG")
        named = [("--runtime-class", self.runtime_class), ("--supplied-tls", self.tls_secret)]
        named = [(flag, name) for flag, name in named if name]
        for flag, name in named + [("--pull-secret", name) for name in self.pull_secrets]:
            if not re.fullmatch(SUBDOMAIN, name):
                raise InputError(
                    f"{flag} is {quoted(name)}; a name has lower-case letters, digits, - and ."
                )

    @property
    def serve(self) -> ServeSettings:
        return build(ServeSettings, self.settings)

    @property
    def agent(self) -> AgentSettings:
        return build(AgentSettings, self.settings)

    @property
    def uses_dra(self) -> bool:
        return self.settings.get("handOff") == DRA

    @property
    def recreates_pods(self) -> bool:
        return self.serve.recreate_pods

    @property
    def ports(self) -> dict[str, int]:
        """By name, the ports that `serve` opens to the network. Every program has `metrics`."""
        serve = self.serve
        addresses = {
            "metrics": serve.metrics_listen or f":{METRICS_PORT}",
            "webhook": serve.webhook_listen,
            "usage": serve.usage_listen,
        }
        return {name: split_address(address)[1] for name, address in addresses.items() if address}

    @property
    def scheduler_port(self) -> int:
        return SCHEDULER_HOST_PORT if self.host_network else SCHEDULER_PORT

    @property
    def has_old_kubelets(self) -> bool:
        """Whether some kubelet lists its pods only to those who may use `nodes/proxy`."""
        oldest = release_of(self.oldest_kubelet or self.scheduler_version, "--oldest-kubelet")
        scheduler = release_of(self.scheduler_version, "--kubernetes-version")
        return min(oldest.minor, scheduler.minor) < FINE_GRAINED_MINOR

    def user(self, component: str) -> str:
        return f"system:serviceaccount:{self.namespace}:gpuctl-{component}"


def resource(
    kind: str, name: str, component: str, namespace: str | None = None, **body: object
) -> Json:
    """An object of gpuctl's. `kind` begins with the API version, as in ``apps/v1/Deployment``."""
    api_version, _, kind = kind.rpartition("/")
    metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": metadata | {"labels": labels_of(component)},
        **body,
    }
