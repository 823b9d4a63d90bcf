"""What the manifests and the programs agree on, and whether the installed scheduler works."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from gpuctl.objects import names
from gpuctl.objects.meta import Json

SERVICE = "gpuctl"
WEBHOOKS = "gpuctl"
"""The MutatingWebhookConfiguration."""
ADMIT_PATH, TRANSLATE_PATH, HIDE_PATH = "/admit", "/translate", "/hide"
CLAIMS_PATH = "/claims"
CARD_GUARD = "gpuctl-cards"
"""The ValidatingAdmissionPolicy that keeps the cards from containers that ask for none."""

USAGE_GROUP, USAGE_VERSION = f"usage.{names.GROUP}", "v1alpha1"
USAGE_API_SERVICE = f"{USAGE_VERSION}.{USAGE_GROUP}"

ENABLED_LABEL = f"{names.PREFIX}enabled"
"""`true` on a Node: run the agent here."""
TRANSLATE_LABEL = f"{names.PREFIX}translate"
"""`true` on a Namespace: rewrite pods that were written for other GPU systems."""
TRANSLATED_LABEL = f"{names.PREFIX}translated"
"""On a Pod that the webhook has rewritten."""
TRANSLATED_FROM = f"{names.PREFIX}translated-from"
"""An annotation on such a Pod: what it asked for, which its namespace's quotas still count."""
QUOTA_TICKET = f"{names.PREFIX}quota-ticket"
"""An annotation on a Pod that the webhook has charged to a ResourceQuota."""
SEE_GPUS_LABEL = f"{names.PREFIX}see-gpus"
"""`true` on a Namespace: do not hide the cards from containers that ask for none."""


def labels_of(component: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "gpuctl", "app.kubernetes.io/component": component}


AGENT_LABELS = labels_of("agent")
SCHEDULER_LABELS = labels_of("scheduler")
SCHEDULER_CONTAINER = "kube-scheduler"
OWN_HOST_NAME = "@hostname"
"""As `replicaName`: this machine's host name, which on the host's network no manifest can know."""

_VERSION = re.compile(r"v?1\.([0-9]{1,3})(?:\.([0-9]{1,3}))?([-+].*)?")
_CLOCK_SKEW = timedelta(minutes=2)


class Release(NamedTuple):
    """A release of Kubernetes 1."""

    minor: int
    patch: int | None


def read_release(version: str) -> Release | None:
    """The release that ``1.34`` or ``v1.33.5-gke.1`` names; None if it is not a version."""
    found = _VERSION.fullmatch(version.strip())
    return found and Release(int(found[1]), int(found[2]) if found[2] else None)


class SchedulerProblem(NamedTuple):
    """Something wrong with gpuctl's kube-scheduler."""

    message: str
    """The problem and its fix."""
    stops_scheduling: bool
    """Whether no pod is being scheduled at all."""


def scheduler_problem(
    lease: Json | None, pods: Iterable[Json], server_version: str, now: datetime | None = None
) -> SchedulerProblem | None:
    """Why the installed scheduler does not run, or does not suit the API server.

    `lease` is None if the scheduler's Lease does not exist. `pods` are those with
    `SCHEDULER_LABELS`; with none, gpuctl may be running as plain processes, which take no Lease.
    Without `now`, a Lease's age is not judged. An empty `server_version` is not compared.
    """
    pods = list(pods)
    if not pods and lease is None:
        return None
    skew = next(filter(None, (_skew(pod, server_version) for pod in pods)), None)
    if _is_held(lease, now):
        return SchedulerProblem(skew, stops_scheduling=False) if skew else None
    namespace = (pods[0] if pods else lease or {})["metadata"].get("namespace", names.NAMESPACE)
    kubectl, deployment = f"kubectl -n {namespace}", "deployment/gpuctl-scheduler"
    if skew:
        cause = skew
    elif any(_is_ready(pod) for pod in pods):
        cause = f"if that lasts, see `{kubectl} logs {deployment} -c {SCHEDULER_CONTAINER}`"
    elif pods:
        cause = (
            f"its pods are not ready. See `{kubectl} logs {deployment} -c {SCHEDULER_CONTAINER}`; "
            "one cause is a kube-scheduler that is newer than the cluster"
        )
    else:
        cause = f"it has no pods. See `{kubectl} describe {deployment}`"
    stopped = f"no gpuctl pod is being scheduled, as nobody holds the Lease {names.SCHEDULER_LEASE}"
    return SchedulerProblem(f"{stopped}: {cause}", stops_scheduling=True)


def _is_held(lease: Json | None, now: datetime | None) -> bool:
    spec = (lease or {}).get("spec") or {}
    if not spec.get("holderIdentity"):
        return False
    if now is None or not spec.get("renewTime"):
        return True
    lasts = timedelta(seconds=spec.get("leaseDurationSeconds") or 0) + _CLOCK_SKEW
    return now < datetime.fromisoformat(spec["renewTime"]) + lasts


def _is_ready(pod: Json) -> bool:
    conditions = pod.get("status", {}).get("conditions") or ()
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def _skew(pod: Json, server_version: str) -> str | None:
    """Words a kube-scheduler that is newer than the API server, or over one minor older.

    https://kubernetes.io/releases/version-skew-policy/
    """
    images = {each["name"]: each.get("image", "") for each in pod["spec"]["containers"]}
    tag = images.get(SCHEDULER_CONTAINER, "").partition("@")[0].rpartition(":")[2]
    scheduler, server = read_release(tag), read_release(server_version)
    if scheduler is None or server is None or 0 <= server.minor - scheduler.minor <= 1:
        return None
    how = "newer" if scheduler.minor > server.minor else "more than one minor version older"
    return (
        f"gpuctl's kube-scheduler is {tag}, {how} than the API server's {server_version}. "
        f"Apply `gpuctl manifests` again, or upgrade the chart, for Kubernetes 1.{server.minor}"
    )
