"""The pods that `serve` may bind by itself: those of which it understands every field.

A field is listed if the model of the rules covers it, or if kube-scheduler does not read it. One
that a later Kubernetes adds is therefore off the list until somebody has looked at it. See
https://github.com/kubernetes/kubernetes/tree/v1.34.1/pkg/scheduler/framework/plugins
"""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from gpuctl.objects import names
from gpuctl.objects.meta import Json
from gpuctl.objects.pods import Pod
from gpuctl.objects.resource_claims import own_claims

_Listed = Mapping[str, Any]
"""By key: None for any value, a set of the allowed values, or the fields of its object or items."""


def _any(keys: str) -> _Listed:
    return dict.fromkeys(keys.split())


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_RESOURCES = _any("limits requests claims")
_CONTAINER = {
    **_any("name image command args workingDir ports envFrom env resizePolicy restartPolicy"),
    **_any("volumeMounts volumeDevices livenessProbe readinessProbe startupProbe lifecycle"),
    **_any("terminationMessagePath terminationMessagePolicy imagePullPolicy securityContext"),
    **_any("stdin stdinOnce tty"),
    "resources": _RESOURCES,
}
_TERM = _any(
    "labelSelector namespaces topologyKey namespaceSelector matchLabelKeys mismatchLabelKeys"
)
_SPEC: _Listed = {
    **_any("restartPolicy terminationGracePeriodSeconds activeDeadlineSeconds dnsPolicy dnsConfig"),
    **_any("serviceAccountName serviceAccount automountServiceAccountToken imagePullSecrets os"),
    **_any("hostNetwork hostPID hostIPC hostUsers shareProcessNamespace securityContext"),
    **_any("hostname hostnameOverride subdomain hostAliases setHostnameAsFQDN enableServiceLinks"),
    **_any("schedulerName nodeSelector priorityClassName priority preemptionPolicy readinessGates"),
    **_any("runtimeClassName overhead schedulingGates resourceClaims ephemeralContainers"),
    "containers": _CONTAINER,
    "initContainers": _CONTAINER,
    "resources": _RESOURCES,
    "volumes": _any(
        "name emptyDir configMap secret projected downwardAPI hostPath nfs csi image "
        "persistentVolumeClaim"
    ),
    "tolerations": {**_any("key value effect tolerationSeconds"), "operator": {"Exists", "Equal"}},
    "affinity": {
        "nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": _any("matchExpressions matchFields")}},
        "podAffinity": {_REQUIRED: _TERM},
        "podAntiAffinity": {_REQUIRED: _TERM},
    },
    "topologySpreadConstraints": {
        **_any("maxSkew topologyKey labelSelector minDomains matchLabelKeys"),
        **_any("nodeAffinityPolicy nodeTaintsPolicy"),
        "whenUnsatisfiable": {"DoNotSchedule"},
    },
}
_PLAIN_RESOURCES = ("cpu", "memory", "ephemeral-storage")


_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_SCHEDULING = {
    "tolerations": dict.fromkeys(_SPEC["tolerations"]),
    "topologySpreadConstraints": dict.fromkeys(_SPEC["topologySpreadConstraints"]),
    "affinity": {kind: {**known, _PREFERRED: None} for kind, known in _SPEC["affinity"].items()},
    "resources": _RESOURCES,
    "resourceClaims": _any("name resourceClaimName resourceClaimTemplateName source"),
    "schedulingGroup": _any("podGroupName"),
}
_SEEN = {**dict.fromkeys(_SPEC), **_any("nodeName workloadRef"), **_SCHEDULING}
SPEC_FIELDS, SCHEDULING_FIELDS = frozenset(_SEEN), frozenset(_SCHEDULING)
"""All that gpuctl has seen in a pod's spec, and those of them in which a new field matters too."""


def unseen_fields(written_spec: Json) -> tuple[str, ...]:
    """Those that no rule of the model knows, be they a later release's or misspelt."""
    return tuple(dict.fromkeys(_unlisted_fields(written_spec, _SEEN, "spec")))


def unlisted(pod: Pod, written_spec: Json | None = None) -> str | None:
    """The first thing in the pod that is off the list. Only the written spec shows new fields."""
    if pod.spec.unseen_fields:
        return pod.spec.unseen_fields[0]
    found = _unlisted_fields(written_spec or msgspec.to_builtins(pod.spec), _SPEC, "spec")
    return next(found, None) or next(_unlisted_needs(pod), None)


def _unlisted_fields(value: object, listed: _Listed, place: str) -> Iterator[str]:
    for item in value if isinstance(value, list | tuple) else (value,):
        for key, inner in item.items() if isinstance(item, dict) else ():
            if inner in (None, "", [], ()):
                continue
            if key not in listed:
                yield f"{place}.{key}"
            elif isinstance(allowed := listed[key], set):
                if not (isinstance(inner, str) and inner in allowed):
                    yield f"{place}.{key}: {inner}"
            elif allowed is not None:
                yield from _unlisted_fields(inner, allowed, f"{place}.{key}")


def _unlisted_needs(pod: Pod) -> Iterator[str]:
    """Another extended resource may stand for the devices of a DRA driver."""
    for entry in pod.spec.resource_claims:
        if entry.name not in own_claims(pod):
            yield f"the claim {entry.name}"
    for _, container in pod.containers():
        for name in (*container.resources.limits, *container.resources.requests):
            if name not in _PLAIN_RESOURCES and not name.startswith((names.PREFIX, "hugepages-")):
                yield f"the resource {name}"
