"""The controllers of Deployments, StatefulSets and Jobs, and of their disruption budgets.

From https://github.com/kubernetes/kubernetes/tree/v1.34.1/pkg/controller:

- deployment/rolling.go: new pods are made up to the surge, and old ones go while enough are ready.
  A ReplicaSet replaces a pod as soon as it is being deleted.
- statefulset/stateful_set_control.go: a pod is made again only once it has gone. A failed one is
  deleted.
- job/job_controller.go: a pod that is being deleted is replaced at once, and counts as failed if it
  has the tracking finalizer. A pod with no finalizer is not counted when it succeeds or fails
  either. It looks at changes in batches.
- disruption/disruption.go: a budget allows what is ready beyond its minimum.
"""

import itertools

from gpuctl.kube import paths
from tests.simulation.api_server import BUDGETS, is_ready, is_stopping, phase
from tests.testbed import specs

TRACKING = "batch.kubernetes.io/job-tracking"
POD_INDEX, JOB_INDEX = "apps.kubernetes.io/pod-index", "batch.kubernetes.io/job-completion-index"


class Workload:
    """A bare pod. The others override `sync`, which is called after any change to their pods."""

    kind, runs_s = None, None

    def __init__(self, world, name, namespace, ask, *, replicas=1, minimum=None, **terms):
        self.world, self.api, self.name, self.namespace = world, world.api, name, namespace
        self.ask, self.replicas, self.minimum, self.terms = ask, replicas, minimum, terms
        self.pods, self.version, self.starts, self.is_removed = {}, 0, True, False
        self._numbers = itertools.count()

    def live(self):
        pods = self.pods.values()
        return [p for p in pods if not is_stopping(p) and phase(p) in ("Pending", "Running")]

    def see(self, pod, gone):
        if gone:
            del self.pods[pod["metadata"]["name"]]
        else:
            self.pods[pod["metadata"]["name"]] = pod
        self._update_budget()

    async def sync(self):
        if not next(self._numbers):
            await self.create(self.name)

    def remove(self):
        self.is_removed = True
        self.api.remove(f"{BUDGETS.format(self.namespace)}/{self.name}")
        for pod in list(self.pods.values()):
            self.api.terminate(pod, min(pod["spec"]["terminationGracePeriodSeconds"], 45))

    async def create(self, name, owner=None, index=None, **metadata):
        terms, ask = self.terms, dict(self.ask)
        written = {"labels": {}, "annotations": {}}
        if self.minimum:
            within = {"within": terms["within"]} if "within" in terms else {}
            written = specs.member(terms.get("group", self.name), self.minimum, **within)
            self._add_parts(written, index)
        written["labels"] |= {"app": self.name, "pod-template-hash": f"v{self.version}"}
        if index is not None:
            written["labels"][POD_INDEX if self.kind == "StatefulSet" else JOB_INDEX] = str(index)
        written["annotations"] |= terms.get("annotations", {})
        if "user" in terms:
            written["labels"]["user"] = terms["user"]
        if terms.get("guest"):
            written["annotations"]["gpuctl.io/guest"] = "true"
        if "mig" in ask:
            written["annotations"]["gpuctl.io/mig"] = ask.pop("mig")
        pod = specs.pod(name, namespace=self.namespace, cpu="1", **ask, **written)
        if terms.get("claims"):
            pod = self._claiming(name, written)
        pod["spec"] |= {
            "priority": terms.get("priority", 0),
            "preemptionPolicy": "Never" if terms.get("never") else "PreemptLowerPriority",
            "terminationGracePeriodSeconds": terms.get("grace_s", 30),
        }
        if terms.get("direct") is True or (terms.get("direct") == "some" and len(self.pods) % 2):
            del pod["spec"]["schedulerName"]  # so the webhook chooses
        if terms.get("deadline"):
            pod["spec"]["activeDeadlineSeconds"] = self.runs_s + 30
        if self.kind:
            reference = {"kind": self.kind, "name": owner or self.name, "controller": True}
            metadata["ownerReferences"] = [reference]
        pod["metadata"] |= metadata
        await self.world.create(pod, self)

    def _claiming(self, name, written):
        """The same pod, which asks through a template in place of limits."""
        capacity = dict(self.ask)
        wish = specs.request(count=capacity.pop("gpu", 1), **capacity)
        template = specs.template(self.name, wish, namespace=self.namespace)
        self.api.store(paths.claim_templates(self.namespace, ""), template)
        return specs.claiming(name, self.name, namespace=self.namespace, cpu="1", **written)

    def _add_parts(self, written, index):
        """`roles` has each role's minimum. Unless it names a `role`, its pods take turns."""
        if roles := self.terms.get("roles"):
            role = self.terms.get("role") or list(roles)[index % len(roles)]
            written["labels"]["gpuctl.io/group-role"] = role
            minimums = ",".join(f"{name}={minimum}" for name, minimum in roles.items())
            written["annotations"]["gpuctl.io/role-min"] = minimums
        if "segments" in self.terms:
            written["annotations"]["gpuctl.io/role-segments"] = self.terms["segments"]

    def _update_budget(self):
        if "budget" not in self.terms or self.is_removed:
            return
        healthy = sum(map(is_ready, self.live()))
        desired = max(self.replicas - self.terms["budget"], 0)
        status = {
            "currentHealthy": healthy,
            "desiredHealthy": desired,
            "disruptionsAllowed": max(healthy - desired, 0),
        }
        collection = BUDGETS.format(self.namespace)
        if self.api.objects.get(f"{collection}/{self.name}", {}).get("status") != status:
            budget = {
                "apiVersion": "policy/v1",
                "kind": "PodDisruptionBudget",
                "metadata": {"name": self.name, "namespace": self.namespace},
                "spec": {"selector": {"matchLabels": {"app": self.name}}},
                "status": status,
            }
            self.api.store(collection, budget)


class Deployment(Workload):
    """With a surge of 1 none may be unavailable, and with a surge of 0 one may."""

    kind = "ReplicaSet"

    def __init__(self, *arguments, surge, **terms):
        super().__init__(*arguments, **terms)
        self._surge, self._sizes = surge, {}

    async def sync(self):
        sizes, newest, by_version = self._sizes, self.version, {}
        for pod in self.live():
            version = int(pod["metadata"]["labels"]["pod-template-hash"][1:])
            by_version.setdefault(version, []).append(pod)
        old = sum(size for version, size in sizes.items() if version != newest)
        room = self.replicas + self._surge - old
        sizes[newest] = max(min(self.replicas, room), sizes.get(newest, 0))
        least_ready = self.replicas - (1 - self._surge)
        spare = old + sum(map(is_ready, by_version.get(newest, ()))) - least_ready
        for version in sorted(sizes):
            pods = sorted(by_version.get(version, ()), key=is_ready)
            if version != newest and spare > 0:
                fewer = min(spare, sizes[version])
                sizes[version], spare = sizes[version] - fewer, spare - fewer
            for pod in pods[: max(len(pods) - sizes[version], 0)]:
                self.api.terminate(pod)
            for _ in range(sizes[version] - len(pods)):
                current, self.version = self.version, version
                await self.create(f"{self.name}-{next(self._numbers)}", f"{self.name}-v{version}")
                self.version = current


class StatefulSet(Workload):
    kind = "StatefulSet"

    async def sync(self):
        for pod in [pod for pod in self.pods.values() if phase(pod) == "Failed"]:
            self.api.terminate(pod)
        for index in range(self.replicas):
            if (name := f"{self.name}-{index}") not in self.pods:
                await self.create(name, index=index)
        live = self.live()
        old = [
            p for p in live if p["metadata"]["labels"]["pod-template-hash"] != f"v{self.version}"
        ]
        if old and sum(map(is_ready, live)) == self.replicas:
            self.api.terminate(old[-1])


class Job(Workload):
    """A member of a group gets on with its work only while enough of the group run."""

    kind = "Job"

    def __init__(self, *arguments, size, completions, runs_s, **terms):
        super().__init__(*arguments, replicas=size, **terms)
        self.completions, self.runs_s = completions, runs_s
        self.succeeded, self.failed = set(), set()
        """The UIDs of the pods that it has counted."""
        self._done = set()  # their indexes. It is an Indexed Job if it has segments

    def see(self, pod, gone):
        super().see(pod, gone)
        if TRACKING in pod["metadata"].get("finalizers", ()) and not self.is_removed:
            if phase(pod) == "Succeeded":
                self.succeeded.add(pod["metadata"]["uid"])
                self._done.add(pod["metadata"]["labels"].get(JOB_INDEX))
            elif gone or is_stopping(pod):
                self.failed.add(pod["metadata"]["uid"])

    async def sync(self):
        for pod in self.pods.values():
            if phase(pod) == "Failed" and TRACKING in pod["metadata"]["finalizers"]:
                self.failed.add(pod["metadata"]["uid"])
        wanted = min(self.replicas, self.completions - len(self.succeeded))
        taken = self._done | {pod["metadata"]["labels"].get(JOB_INDEX) for pod in self.live()}
        free = (index for index in itertools.count() if str(index) not in taken)
        for _ in range(wanted - len(self.live())):
            name = f"{self.name}-{next(self._numbers)}"
            index = next(free) if "segments" in self.terms else None
            await self.create(name, index=index, finalizers=[TRACKING])
