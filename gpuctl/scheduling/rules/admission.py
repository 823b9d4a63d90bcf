"""What the API server, with gpuctl's webhook, would do to a pod that does not exist yet.

https://github.com/kubernetes/kubernetes/tree/v1.34.1/plugin/pkg/admission has the plugins:
runtimeclass, defaulttolerationseconds, extendedresourcetoleration and limitranger.
"""

import contextlib

from msgspec.structs import replace

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.constraints import NOT_READY_KEYS, Toleration
from gpuctl.errors import InputError
from gpuctl.hardware.models import MODELS
from gpuctl.objects import names
from gpuctl.objects.asks import annotated_limits, read_asks
from gpuctl.objects.installation import TRANSLATE_LABEL
from gpuctl.objects.pods import Container, Pod, PodSpec
from gpuctl.objects.quantity import Quantity
from gpuctl.scheduling.rules import limit_ranges
from gpuctl.scheduling.rules.amounts import is_extended
from gpuctl.scheduling.rules.catalog import Catalog
from gpuctl.scheduling.rules.holdings import Holdings

_CLOUD_LABELS = (
    "cloud.google.com/gke-",
    "eks.amazonaws.com/",
    "karpenter.k8s.aws/",
    "kubernetes.azure.com/",
)
"""These clouds turn on ExtendedResourceToleration, which is off elsewhere."""
_WEBHOOK_TOLERATION = Toleration("nvidia.com/gpu", "Exists", "", "NoSchedule")
"""That of the default `tolerateTaints`."""


class _Cluster:
    """What the nodes tell of the cluster's admission."""

    def __init__(self, ledger: Ledger) -> None:
        nodes = list(ledger.nodes())
        keys = {key for node in nodes for key in node.labels}
        self.is_cloud = any(key.startswith(_CLOUD_LABELS) for key in keys)
        # Every pod gets a toleration of both, but it matters only beside such a taint.
        tainted = {taint.key for node in nodes for taint in node.taints}
        self.not_ready_keys = [key for key in NOT_READY_KEYS if key in tainted]
        offered = {card.mig.profiles for node in nodes for card in node.cards if card.mig}
        profiles = [p for each in (*offered, *(m.mig_profiles for m in MODELS)) for p in each]
        profiles.sort(key=lambda profile: -profile.memory_mib)
        self.least_slice_mib = {profile.name: profile.memory_mib for profile in profiles}


class Admission:
    """Admission's changes. `Creations` has its refusals."""

    def __init__(self, ledger: Ledger, catalog: Catalog) -> None:
        self._ledger, self._catalog = ledger, catalog
        self.holdings = Holdings(ledger)
        self._cluster: _Cluster | None = None
        self._last: tuple[PodSpec, str, int, PodSpec] | None = None

    def forget_nodes(self) -> None:
        self._cluster = self._last = None
        self.holdings.forget_nodes()

    def _of_cluster(self) -> _Cluster:
        self._cluster = self._cluster or _Cluster(self._ledger)
        return self._cluster

    def admit(self, pod: Pod) -> Pod:
        last, version = self._last, self._catalog.version
        # Replicas come in a row and share one spec, as their admitted copies then do.
        if last is None or last[0] is not pod.spec or last[1:3] != (pod.namespace, version):
            last = self._last = pod.spec, pod.namespace, version, self._admitted(pod)
        return pod if last[3] is pod.spec else replace(pod, spec=last[3])

    def translates(self, namespace: str) -> bool:
        """Whether the webhook rewrites other systems' requests there."""
        found = self._catalog.namespaces.get(namespace)
        return found is not None and found.metadata.labels.get(TRANSLATE_LABEL) == "true"

    def _admitted(self, pod: Pod) -> PodSpec:
        catalog, cluster, spec = self._catalog, self._of_cluster(), pod.spec
        if ranges := catalog.limit_ranges.within(pod.namespace):
            with contextlib.suppress(InputError):  # reading the request reports a bad amount
                spec = limit_ranges.with_defaults(pod, ranges)
        added = [
            Toleration(key, "Exists", "", "NoExecute")
            for key in cluster.not_ready_keys
            # One of its own takes that place, even if its value matches no taint.
            if not any(
                t.key in ("", key) and t.effect in ("", "NoExecute") for t in spec.tolerations
            )
        ]
        resources = {
            name: None
            for container in spec.init_containers + spec.containers
            for name in container.resources.limits | container.resources.requests
            if "/" in name
        }
        for name in resources:
            if cluster.is_cloud and is_extended(name):
                added.append(Toleration(name, "Exists", "", "NoSchedule"))
            if name in names.RESOURCES or (
                names.is_foreign_gpu(name) and self.translates(pod.namespace)
            ):
                added.append(_WEBHOOK_TOLERATION)
        if runtime := catalog.runtime_classes.get(spec.runtime_class_name):
            added += runtime.scheduling.tolerations
            spec = replace(
                spec,
                overhead=spec.overhead or runtime.overhead.pod_fixed,
                node_selector=runtime.scheduling.node_selector | (spec.node_selector or {}),
            )
        if added:
            spec = replace(spec, tolerations=tuple(dict.fromkeys((*spec.tolerations, *added))))
        return spec

    def as_counted(self, pod: Pod) -> Pod:
        """An admitted pod with what only quotas and limit ranges see: the default priority class,
        and the limits that the webhook writes because they are implied or annotated."""
        implied: dict[str, dict[str, Quantity]] = {}
        annotated = annotated_limits(pod)
        for ask in read_asks(pod, default_count=True):
            limits = implied[ask.container] = {names.GPU: ask.count}
            if ask.exclusive:
                limits[names.COMPUTE] = ask.compute * ask.count
            if size_mib := self._of_cluster().least_slice_mib.get(ask.mig or ""):
                limits[names.MEMORY] = f"{size_mib * ask.count}Mi"
            limits.update(annotated.get(ask.container, {}))

        def written(container: Container) -> Container:
            limits = implied.get(container.name, {}) | container.resources.limits
            return replace(container, resources=replace(container.resources, limits=limits))

        defaults = [each for each in self._catalog.priority_classes if each.global_default]
        default = min(defaults, key=lambda each: each.value).metadata.name if defaults else ""
        spec = replace(
            pod.spec,
            containers=tuple(map(written, pod.spec.containers)),
            init_containers=tuple(map(written, pod.spec.init_containers)),
            priority_class_name=pod.spec.priority_class_name or default,
        )
        return replace(pod, spec=spec)
