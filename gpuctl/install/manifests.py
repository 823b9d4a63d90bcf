"""Everything that a cluster needs, in an order in which it can be applied."""

from collections.abc import Iterable
from itertools import chain

import yaml

from gpuctl.install.admission import admission
from gpuctl.install.crds import crds
from gpuctl.install.monitoring import pod_monitor, prometheus_rule
from gpuctl.install.options import Options, resource
from gpuctl.install.priority import priority
from gpuctl.install.rbac import rbac
from gpuctl.install.workloads import workloads
from gpuctl.objects.meta import Json


def manifests(options: Options) -> list[Json]:
    namespace = resource("v1/Namespace", options.namespace, "namespace")
    namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = "privileged"
    # A namespace of Kubernetes' own must not be relabelled, or deleted by an uninstall.
    own = [] if options.namespace in ("default", "kube-system") else [namespace]
    parts = (rbac, priority, workloads, pod_monitor, prometheus_rule, admission)
    return [*own, *crds(), *chain.from_iterable(part(options) for part in parts)]


class _WithoutAliases(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def as_yaml(objects: Iterable[Json]) -> str:
    return yaml.dump_all(objects, Dumper=_WithoutAliases, sort_keys=False, width=100)
