"""All that the API server stored during a run, told to the simulation's oracle in order."""

import json
import threading
import time
from functools import partial
from typing import NamedTuple

import urllib3

from gpuctl.kube import paths
from tests.simulation.oracle import Oracle
from tests.testbed import auditor
from tests.testbed.cluster import ApiFailure

_WATCHED = {
    "Pod": paths.pods(),
    "Node": paths.nodes(),
    "GpuNode": paths.gpunodes(),
    "GpuQueue": paths.gpuqueues(),
    "PodDisruptionBudget": paths.budgets(),
    "Event": "/api/v1/events",
}
_EVICTION_EVENTS = ("Reclaimed", "Preempted", "Repacked", "GroupIncomplete")
_JUDGE_EVERY_S = 5


class Change(NamedTuple):
    version: int
    at_s: float
    raw: dict
    is_gone: bool


class Witness:
    """Watches while it is entered. Times are those of `now_s`."""

    def __init__(self, cluster, longest_job_s):
        self._cluster, self._epoch_s, self._changes = cluster, time.time(), []
        self._oracle = Oracle(longest_job_s, self._epoch_s)
        self._doings = []  # when each began, and what to tell the oracle then
        self.drained = set()
        """The UIDs of the pods that somebody other than gpuctl has asked to leave."""
        self.evictions = []
        """The reason of each, once `verdict` has been called."""
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._watch, args=[kind]) for kind in _WATCHED]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._ended_s = self.now_s()
        self._done.set()
        for thread in self._threads:
            thread.join()

    def now_s(self):
        return time.time() - self._epoch_s

    def changed(self):
        """The run changes demand or the cluster now."""
        self._doings.append((now_s := self.now_s(), partial(self._oracle.changed, now_s)))

    def outage(self, from_s, until_s):
        self._doings.append((from_s, partial(self._oracle.outage, from_s, until_s)))

    def history(self):
        """In etcd's order. A change happened no later than any later one was heard of."""
        changes, latest_s = sorted(self._changes, key=lambda each: each.version), float("inf")
        for position in reversed(range(len(changes))):
            latest_s = min(latest_s, changes[position].at_s)
            changes[position] = changes[position]._replace(at_s=latest_s)
        return changes

    def verdict(self):
        """The promises that were broken. Call it once, after the run."""
        oracle, history, objects, judged_s = self._oracle, self.history(), {}, 0
        doings = sorted(self._doings, key=lambda each: each[0], reverse=True)
        victims = self._victims(history)

        def reach(time_s):
            """The oracle must hear of nothing before its time."""
            while doings and doings[-1][0] <= time_s:
                doings.pop()[1]()
            return time_s

        oracle.observe(0, [])
        for _, at_s, raw, is_gone in history:
            if raw["kind"] == "Event":
                continue
            while judged_s + _JUDGE_EVERY_S < at_s:
                oracle.judge(reach(judged_s := judged_s + _JUDGE_EVERY_S))
            reach(at_s)
            before = objects.pop(uid := raw["metadata"]["uid"], None)
            if uid in victims and before and _is_running(before):
                if is_gone or not _is_running(raw):
                    reason, is_forced = victims.pop(uid)
                    self.evictions.append(reason)
                    oracle.evicted(at_s, before, is_forced=is_forced)
            elif _bearing(before) != _bearing(None if is_gone else raw):
                oracle.changed(at_s)
            if not is_gone:
                objects[uid] = raw
            oracle.observe(at_s, list(objects.values()))
        oracle.judge(reach(max(self._ended_s, history[-1].at_s)))
        return oracle.violations

    def _victims(self, history):
        """By UID, why gpuctl or kube-scheduler removed a pod, and whether against a budget."""
        events, conditions, budgets, shielded = {}, {}, {}, {}
        for _, at_s, raw, is_gone in history:
            uid = raw["metadata"]["uid"]
            if raw["kind"] == "Event" and raw.get("reason") in _EVICTION_EVENTS:
                events[raw["involvedObject"]["uid"]] = raw["reason"]
                self._oracle.event(at_s, raw["involvedObject"]["uid"], raw["reason"])
            elif raw["kind"] == "PodDisruptionBudget":
                budgets[uid] = None if is_gone else raw
            elif raw["kind"] == "Pod":
                if _is_running(raw):
                    shielded[uid] = any(_forbids(each, raw) for each in budgets.values() if each)
                for each in raw["status"].get("conditions", ()):
                    if each.get("reason") in ("EvictionByEvictionAPI", "PreemptionByScheduler"):
                        conditions[uid] = each["reason"]
        return {
            uid: (
                events.get(uid) or conditions[uid],
                shielded.get(uid, False) and conditions.get(uid) != "EvictionByEvictionAPI",
            )
            for uid in events.keys() | (conditions.keys() - self.drained)
        }

    def _watch(self, kind):
        path, version, known = _WATCHED[kind], None, {}

        def see(raw, at_version, *, is_gone):
            self._changes.append(Change(int(at_version), self.now_s(), raw, is_gone))
            known[raw["metadata"]["uid"]] = raw
            if is_gone:
                del known[raw["metadata"]["uid"]]

        while not self._done.is_set():
            try:
                if version is None:
                    found = self._cluster.get(path)
                    version = found["metadata"]["resourceVersion"]
                    listed = {
                        raw["metadata"]["uid"]: raw | {"kind": kind} for raw in found["items"]
                    }
                    # When they went is lost. Too early is the side on which nobody is accused.
                    for uid in known.keys() - listed.keys():
                        see(known[uid], known[uid]["metadata"]["resourceVersion"], is_gone=True)
                    for uid, raw in listed.items():
                        stored = raw["metadata"]["resourceVersion"]
                        if uid not in known or known[uid]["metadata"]["resourceVersion"] != stored:
                            see(raw, stored, is_gone=False)
                query = f"watch=true&timeoutSeconds=1&resourceVersion={version}"
                for event in map(json.loads, self._cluster.lines(f"{path}?{query}")):
                    if (raw := event.get("object", {})).get("kind") != kind:
                        version = None  # the version is too old, as after a restart
                        self._done.wait(0.2)
                        break
                    version = raw["metadata"]["resourceVersion"]
                    see(raw, version, is_gone=event["type"] == "DELETED")
            except (ApiFailure, urllib3.exceptions.HTTPError, ValueError):
                self._done.wait(0.2)  # the API server is restarting


def _is_running(pod):
    is_bound = bool(pod["spec"].get("nodeName"))
    return is_bound and auditor.is_live(pod) and "deletionTimestamp" not in pod["metadata"]


def _forbids(budget, pod):
    return (
        budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
        and budget["spec"]["selector"]["matchLabels"].items()
        <= pod["metadata"].get("labels", {}).items()
        and not budget.get("status", {}).get("disruptionsAllowed")
    )


def _bearing(raw):
    """What of an object is demand or supply. An owner's pods only answer what gpuctl does."""
    if raw is None:
        return None
    if raw["kind"] == "Pod":
        if not auditor.is_live(raw) or "deletionTimestamp" in raw["metadata"]:
            return None
        return "a pod" if "ownerReferences" not in raw["metadata"] else None
    if raw["kind"] == "GpuNode":
        status = raw.get("status", {})
        conditions = [each["status"] for each in status.get("conditions", ())]
        return conditions, [card["healthy"] for card in status.get("devices", ())]
    return raw["spec"]
