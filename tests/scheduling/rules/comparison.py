"""The model's answers beside the referee's.

Each pod is judged twice: as it was written, which leaves admission to the model, and as the API
server stored it, with the cluster's objects arriving in any order.
"""

import random
from collections import Counter
from dataclasses import replace

from gpuctl.core.model.refusal import Code
from gpuctl.objects.allow_list import unlisted
from gpuctl.objects.meta import typed
from gpuctl.objects.names import DIRECT_SCHEDULER
from gpuctl.objects.pods import Pod
from tests.scheduling.rules.model import Model

_BY_ADMISSION = {
    Code.QUOTA: ("quota",),
    Code.LIMIT_RANGE: ("usage per", "ratio per", "less than or equal to", "greater than or equal"),
    Code.RUNTIME_CLASS: ("RuntimeClass", "runtimeClass"),
}
"""Words of the API server's refusals."""

MAIN_INPUTS = (
    *("podAffinity", "podAntiAffinity", "namespaces", "namespaceSelector", "matchLabelKeys"),
    *("topologySpreadConstraints", "hostPort", "nodeSelector", "nodeAffinity", "taints"),
    *("tolerations", "unschedulable", "schedulingGates", "containerStatuses", "overhead"),
    *("scheduling", "persistentVolumeClaim", "CSINode", "ResourceQuota", "LimitRange"),
)
FINER_INPUTS = (
    *("mismatchLabelKeys", "maxSkew", "minDomains", "nodeAffinityPolicy", "nodeTaintsPolicy"),
    *("whenUnsatisfiable", "deletionTimestamp", "hostIP", "protocol", "hostNetwork", "matchFields"),
    *("restartPolicy", "allocatedResources", "initContainerStatuses", "reason", "ephemeral"),
    *("allowedTopologies", "CSIStorageCapacity", "maximumVolumeSize", "VolumeAttachment"),
    *("claimRef", "volumeMode", "selector", "accessModes", "volumeAttributesClassName"),
    *("awsElasticBlockStore", "gcePersistentDisk", "iscsi", "rbd", "readOnly"),
    *("volume.kubernetes.io/selected-node", "failure-domain.beta.kubernetes.io/zone"),
    *("storageclass.kubernetes.io/is-default-class", "cloud.google.com/gke-nodepool"),
    *("scopes", "scopeSelector", "globalDefault", "activeDeadlineSeconds"),
    *("min", "max", "default", "defaultRequest", "maxLimitRequestRatio"),
)
"""Fields and kinds. A model that is blind to one must disagree with the referee."""
LISTED_FIELDS = (
    *("nodeSelector", "nodeAffinity", "matchExpressions", "matchFields", "tolerations"),
    *("podAffinity", "podAntiAffinity", "namespaces", "namespaceSelector", "matchLabelKeys"),
    *("topologySpreadConstraints", "maxSkew", "minDomains", "nodeAffinityPolicy"),
    *("nodeTaintsPolicy", "labelSelector", "hostPort", "hostIP", "protocol"),
    *("persistentVolumeClaim", "requests", "initContainers", "overhead", "schedulingGates"),
)
"""Those on the allow-list of direct binding that kube-scheduler's filters read."""


def disagreements(hearing, blind_to=None):
    """A line for each answer of the model's that is not the referee's."""
    for form in ("written", "stored"):
        for case, model, uid in _replay(hearing, form, blind_to):
            verdict, nodes = model.rules.judge(uid), model.open_nodes(uid)
            code = verdict.refusal and verdict.refusal.code
            if case.stored is None:
                agrees = any(word in case.message for word in _BY_ADMISSION.get(code, ()))
            else:
                agrees = nodes == case.passed and code not in _BY_ADMISSION
            if verdict.unknown or not agrees:
                yield (
                    f"seed {hearing.seed}, {case.written['metadata']['name']} as {form}: "
                    f"Kubernetes says {case.passed} {case.message!r}; the model says {nodes}, "
                    f"{verdict.refusal and verdict.refusal.subject!r}, {verdict.unknown}"
                )


def direct_bindings(hearing, blind_to=None):
    """For each pod on the allow-list: its case, and the node that the cycle gives it, or None."""
    cases = [case.stored and replace(case, stored=_direct(case.stored)) for case in hearing.cases]
    direct = replace(hearing, cases=list(filter(None, cases)))
    for case, model, uid in _replay(direct, "stored", blind_to):
        if case.stored["spec"]["schedulerName"] == DIRECT_SCHEDULER:
            yield case, model.direct_node(uid)


def wrong_bindings(hearing, blind_to=None):
    """A line for each direct Binding to a node that kube-scheduler did not pass."""
    for case, node in direct_bindings(hearing, blind_to):
        if node is not None and node not in case.passed:
            yield f"seed {hearing.seed}, {case.stored['metadata']['name']}: bound to {node}"


def decides_bindings(hearing, field):
    """Whether some direct pod would get another answer without it."""
    pairs = zip(direct_bindings(hearing), direct_bindings(hearing, field), strict=True)
    return any(one != other for (_, one), (_, other) in pairs)


def _direct(pod):
    if unlisted(typed(pod, Pod, ""), pod["spec"]):
        return pod
    return pod | {"spec": pod["spec"] | {"schedulerName": DIRECT_SCHEDULER}}


def deciding_codes(hearing):
    """For each code, the cases in which it refused the pod or was all that closed some node."""
    counts = Counter()
    for _, model, uid in _replay(hearing, "written", None):
        verdict, ledger = model.rules.judge(uid), model.state.ledger
        if verdict.refusal:
            counts[verdict.refusal.code] += 1
        elif verdict.excluded:
            by_code, rows = verdict.excluded.by_code, ledger.table().rows
            barring = [
                [code for code, barred in by_code.items() if barred[rows[name]]]
                for name in model.roomy_nodes(uid)
            ]
            counts.update({codes[0] for codes in barring if len(codes) == 1})
    return counts


def _replay(hearing, form, blind_to):
    """Each case that has this form, while the model is in the state that kube-scheduler was in."""
    cases = [case for case in hearing.cases if getattr(case, form)]
    objects = list(hearing.objects)
    if form == "stored":
        objects += [claim for case in cases for claim in case.claims]
        random.Random(hearing.seed).shuffle(objects)
    objects = [_without(blind_to, each) for each in objects if each["kind"] != blind_to]
    model = Model(*objects, complete=form == "stored")
    uids = [model.add(_without(blind_to, getattr(case, form))) for case in cases]
    for case, uid in zip(cases, uids, strict=True):
        yield case, model, uid
        if case.node:
            model.put(uid, case.node)


def _without(key, value):
    if key and isinstance(value, dict):
        return {k: _without(key, v) for k, v in value.items() if k != key}
    if key and isinstance(value, list):
        return [_without(key, each) for each in value]
    return value
