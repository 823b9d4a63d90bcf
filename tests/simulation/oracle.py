"""The seven promises of docs/promises.rst, judged from what the API server holds.

It shares no code with gpuctl, and serves the simulation and the fault run on real kubelets alike.
Tell it each state of the cluster, each eviction and event, and whatever the world does by itself.
Times are seconds since `epoch_s`. A violation begins with the number of its promise.
"""

import bisect
from dataclasses import dataclass

from tests.simulation.capacity import EPSILON, Moment, Tenant
from tests.testbed import auditor

GUARANTEE_S = BROKEN_S = 600
STARVING_S = 300
_TURN_S = 150  # for a pod to be woken, to sit out kube-scheduler's backoff, and to be bound
_STUCK_S, _NOTICE_S = 120, 60
_BLUR_S = 2  # timestamps have no fraction, and a watch is a moment behind
_FOR_ROOM = ("Reclaimed", "Preempted")


@dataclass
class _Eviction:
    at_s: float
    pod: Tenant
    before: Moment
    is_forced: bool
    reason: str = ""


class Oracle:
    """`longest_job_s` bounds how long a Job's pod runs."""

    def __init__(self, longest_job_s, epoch_s=1_767_225_600):
        self.violations, self._longest_job_s, self._epoch_s = [], longest_job_s, epoch_s
        self._times, self._moments, self._tenants = [], [], {}
        self._changes, self._outages, self._hindrances = [0.0], [], []
        self._evictions, self._unjudged, self._events, self._accused = [], [], {}, set()
        self._bound, self._predictions, self._in_parts = {}, [], []

    def broken(self, promise, at_s, words, once=None):
        if (once or words) not in self._accused:
            self._accused.add(once or words)
            self.violations.append(f"{promise}: at {at_s:.0f} s, {words}")

    # What it is told.

    def observe(self, at_s, objects):
        moment = Moment(objects, self._read)
        self._times.append(at_s)
        self._moments.append(moment)
        if new := [pod for pod in moment.pods if pod.node and pod.uid not in self._bound]:
            self._bound |= {pod.uid: (at_s, pod) for pod in new}
            for words in auditor.overbooked(moment.by_kind["Pod"], moment.by_kind["GpuNode"]):
                self.broken(1, at_s, words)
            for pod in new:
                self._check_binding(at_s, moment, pod)

    def changed(self, at_s):
        """Demand or the cluster has changed, and not by gpuctl's doing."""
        self._changes.append(at_s)

    def outage(self, from_s, until_s):
        """`serve` is down, is behind, or has had a call fail."""
        self._outages.append((from_s, until_s))

    def hung(self, at_s, uid):
        """A pod has not stopped. If it was a victim, others must be found, and be given notice."""
        self.changed(at_s)
        if any(each.pod.uid == uid for each in self._evictions):
            self.outage(at_s, at_s + _STUCK_S + _NOTICE_S)

    def hinder(self, namespace, from_s, until_s):
        """The new pods of a namespace cannot start, for a reason that no object shows."""
        self._hindrances.append((namespace, from_s, until_s))

    def evicted(self, at_s, pod, *, is_forced):
        """gpuctl is evicting it now. `is_forced` if that is against its disruption budget."""
        eviction = _Eviction(at_s, Tenant(pod), self._moments[-1], is_forced)
        self._evictions.append(eviction)
        self._unjudged.append(eviction)

    def event(self, at_s, uid, reason):
        self._events.setdefault(uid, {}).setdefault(reason, at_s)

    def predicted(self, at_s, names):
        """`simulate --preempt` places these pods, on a dump of this moment."""
        pods = [pod for pod in self._moments[-1].pods if pod.name in names]
        self._predictions += [(at_s, pod) for pod in pods]

    def unfinished(self):
        """The Jobs' pods that run, or that wait although the empty cluster would hold them."""
        moment = self._moments[-1]
        empty = Moment([raw for raw in moment.objects if raw["kind"] != "Pod"])
        needs = [
            need
            for need in moment.needs.values()
            if not need.beside and empty.fits(need) and empty.is_within(need, "limit")
        ]
        whole = [pod for pod in moment.running if not moment.is_short(pod.group)]
        return [pod.name for pod in (*whole, *(need.first for need in needs))]

    def judge(self, now_s):
        """Check all that takes time to show. Call it every minute or so."""
        moment = self._moments[-1]
        for need in moment.needs.values():
            if now_s + self._epoch_s - need.since_s > _TURN_S:
                self._check_wait(now_s, moment, need)
        for group in list(moment.members):
            if moment.is_short(group):
                self._check_broken(now_s, group)
        self._unjudged = [each for each in self._unjudged if not self._check_eviction(now_s, each)]
        self._check_stillness(now_s)
        self._in_parts = [each for each in self._in_parts if not self._check_start(now_s, *each)]
        for at_s, pod in self._predictions:
            is_due = now_s - at_s > _TURN_S and self._was_still(at_s - _TURN_S, now_s)
            is_stopping = any(each.ends_s for each in moment.pods)
            if is_due and pod.uid not in self._bound and not is_stopping:
                self.broken(7, now_s, f"simulate placed {pod.name}, and serve has not")

    # Waiting.

    def _check_wait(self, now_s, moment, need):
        def for_long(for_s, condition):
            def holds(at_s, then):
                return need.key in then.needs and condition(at_s, then, then.needs[need.key])

            return self._held(now_s, for_s, holds, need.first.namespace)

        longest_s = max((queue["minRuntimeSeconds"] for queue in moment.queues.values()), default=0)
        for promise, for_s, condition, words in (
            (2, GUARANTEE_S + longest_s, self._is_owed, "is within its guarantee"),
            (2, GUARANTEE_S, self._is_owed_now, "is within its guarantee, with victims to hand"),
            (6, _TURN_S + STARVING_S, self._is_left_idle, "fits on free cards"),
            (6, _TURN_S + STARVING_S, self._may_preempt, "outranks pods that would make room"),
            (6, _TURN_S + STARVING_S, self._waits_for_guests, "is held up by guests"),
            (6, _TURN_S + STARVING_S, self._waits_for_idle, "waits for pods that are idle"),
            (6, STARVING_S + 3 * self._longest_job_s, self._starves, "is passed by smaller pods"),
        ):
            if for_long(for_s, condition):
                said = f"{need} {words}, and has waited {for_s} s"
                self.broken(promise, now_s, said, (need.key, words))

    def _is_owed(self, at_s, moment, need, *, early=True):
        def may_go(pod):
            if (queue := moment.queues.get(pod.namespace)) is not None:
                is_ripe = early or not queue["minRuntimeSeconds"]
                return pod.is_guest or (is_ripe and need.first.namespace not in queue["below"])
            is_shielded = moment.has_budget(pod) or moment.is_exempt(pod) or pod.grace_s > 300
            return not is_shielded and pod.priority <= need.first.priority

        if not moment.is_within(need, "guaranteed", self._epoch_s + at_s):
            return False
        # What is left of a guarantee is owed once, to those of the queue that are ahead.
        queue, wanted = moment.queues[need.first.namespace], max(moment.costs(need))
        for other in moment.needs.values():
            is_rival = other is not need and other.first.namespace in queue["below"]
            if is_rival and moment.is_within(other, "guaranteed", surely=False):
                is_older = other.since_s < need.since_s - _BLUR_S
                if (is_older or _is_ahead(moment, other, need)) and moment.fits(other, moment.pods):
                    wanted += max(moment.costs(other))
        if wanted > max(moment.costs(need)) and (
            moment.used(queue, self._epoch_s + at_s) + wanted > queue["guaranteed"] - EPSILON
            or "users" in queue
        ):
            return False
        return moment.fits_by_evicting(need, may_go)

    def _is_owed_now(self, at_s, moment, need):
        """Another guarantee may have a claim on the same cards, and be waiting for more."""
        others = (each for each in moment.needs.values() if each is not need)
        if any(moment.is_within(each, "guaranteed", surely=False) for each in others):
            return False
        is_sure = not any(queue["minRuntimeSeconds"] for queue in moment.queues.values())
        return (is_sure or moment.fits(need)) and self._is_owed(at_s, moment, need, early=False)

    def _is_first(self, at_s, moment, need):
        """Whether it is within its limit, and nothing else that waits could be holding cards."""
        if not moment.is_within(need, "limit", self._epoch_s + at_s):
            return False
        for other in moment.needs.values():
            is_ahead = _is_ahead(moment, other, need)
            is_ahead |= isinstance(other.key, tuple) and bool(other.beside)
            is_ahead |= moment.is_within(other, "inherited", surely=False)
            if other is not need and is_ahead and moment.fits(other, moment.pods):
                return False
        return True

    def _is_left_idle(self, at_s, moment, need):
        is_awaited = any(
            pod.ends_s and pod.ends_s + _STUCK_S > self._epoch_s + at_s for pod in moment.pods
        )
        return not is_awaited and moment.fits(need) and self._is_first(at_s, moment, need)

    def _may_preempt(self, at_s, moment, need):
        def may_go(pod):
            return pod.priority < need.first.priority and not moment.has_budget(pod)

        now_s = self._epoch_s + at_s
        if not need.first.preempts or any(p.ends_s and p.ends_s > now_s + 60 for p in moment.pods):
            return False
        if moment.fits(need) or moment.is_behind(need) or not self._is_first(at_s, moment, need):
            return False
        return moment.fits_by_evicting(need, may_go)

    def _waits_for_guests(self, at_s, moment, need):
        guests = [pod for pod in moment.running if pod.is_on_kept_cards and not pod.group]
        if not guests or any(p.ends_s for p in moment.pods) or moment.fits(need):
            return False
        return moment.fits(need, guests) and self._is_first(at_s, moment, need)

    def _waits_for_idle(self, at_s, moment, need):
        idle = [p for p in moment.running if moment.may_give_way(p, self._epoch_s + at_s)]
        idle = [p for p in idle if not (p.group or moment.has_budget(p))]
        if not idle or any(p.ends_s for p in moment.pods) or any(p.behind for p in need.pods):
            return False
        return (
            not moment.fits(need) and moment.fits(need, idle) and self._is_first(at_s, moment, need)
        )

    def _starves(self, at_s, moment, need):
        """The Jobs in its way would have ended by now, had no others been let in."""
        ending = [p for p in moment.running if p.owner["kind"] == "Job" and not p.group]
        lasting = [p for p in moment.running if p not in ending and p.owner["kind"] in ("", "Job")]
        if lasting or any(p.ends_s for p in moment.pods) or not moment.fits(need, ending):
            return False
        for pod in ending:
            is_guaranteed = any(q["guaranteed"] for q in moment.lineages.get(pod.namespace, ()))
            if pod.priority > need.first.priority or is_guaranteed:
                return False
        return self._is_first(at_s, moment, need)

    def _check_broken(self, now_s, group):
        def is_broken(_, moment):
            return moment.is_short(group) and group in moment.needs

        def is_in_the_way(at_s, moment):
            members = moment.members.get(group, [])
            if any(moment.has_budget(p) and p.namespace not in moment.queues for p in members):
                return False
            # Evicting them gains nothing for one whose room is free before they would have stopped.
            gone_s = self._epoch_s + at_s + max((p.grace_s for p in members), default=0)
            slow = [p for p in moment.pods if self._epoch_s + at_s < (p.ends_s or 0) <= gone_s]
            for need in moment.needs.values():
                if need.key != group and not moment.fits(need, slow) and moment.fits(need, members):
                    others = [raw for raw in moment.objects if not _is_waiting_in(raw, group)]
                    alone = Moment(others, self._read)
                    is_free = not self._is_hindered(need.first.namespace, at_s, at_s)
                    if is_free and self._is_first(at_s, alone, alone.needs[need.key]):
                        return True
            return False

        if self._held(now_s, BROKEN_S + _TURN_S, is_broken) and self._held(
            now_s, _TURN_S, is_in_the_way
        ):
            self.broken(
                5, now_s, f"the broken group {group[1]} sits on cards that another could use"
            )

    # Bindings and evictions.

    def _check_binding(self, at_s, moment, pod):
        if not pod.devices:
            self.broken(1, at_s, f"{pod.name} is bound with no record")
        if pod.segment and moment.is_astray(pod):
            self.broken(5, at_s, f"{pod.name} is bound outside the domain of its segment")
        if pod.segment or pod.roles:
            self._in_parts.append((at_s, pod))
        now_s, lately = self._epoch_s + at_s + _BLUR_S, self._lately(at_s)
        back = [p for then in lately for p in then.pods if then.is_lost(p) and p in moment.running]
        if (left := moment.under_limits(pod, now_s, [*back, *moment.old_replicas(pod)])) < -EPSILON:
            self.broken(3, at_s, f"{pod.name} passes a limit by {-left:g} cards")

    def _check_start(self, now_s, at_s, pod):
        """A member that is no replacement starts with its roles and its segment whole."""
        if now_s < at_s + _TURN_S:
            return False
        before = self._between(at_s - _BLUR_S, at_s)[0][1].members.get(pod.group, ())
        is_first = not any(each.segment == pod.segment for each in before)
        is_whole = any(then.is_useful(pod) for _, then in self._between(at_s, now_s))
        if is_first and not is_whole and self._was_still(at_s, now_s, pod.namespace):
            self.broken(5, at_s, f"{pod.name} was bound without the rest of its segment or roles")
        return True

    def _check_eviction(self, now_s, eviction):
        """Returns whether it has been judged. Its event comes a moment after it."""
        at_s, pod, before = eviction.at_s, eviction.pod, eviction.before
        due_s = at_s + pod.grace_s + _TURN_S
        together = [e for e in self._evictions if abs(e.at_s - at_s) < 1]
        if now_s - at_s < 1:
            return False
        if not eviction.reason:
            reasons = self._events.get(pod.uid, {})
            known = (*_FOR_ROOM, "Repacked", "GroupIncomplete")
            eviction.reason = next((each for each in known if each in reasons), "unknown")
            self._check_victim(eviction)
        if eviction.reason == "Repacked":
            return self._check_emptied(now_s, eviction)
        if eviction.reason not in _FOR_ROOM:
            return True
        due_s = max(due_s, *(each.at_s + each.pod.grace_s + _TURN_S for each in together))
        nodes, waited = {each.pod.node for each in together}, {p.uid for p in before.pods}
        # Its room under a limit that it shared may be all that was wanted.
        limits = (q for q in before.lineages.get(pod.namespace, ()) if q["limit"] < float("inf"))
        kin = {namespace for queue in limits for namespace in queue["below"]}
        started = (p for t, p in self._bound.values() if t > at_s and p.uid in waited)
        if any(p.node in nodes or p.namespace in kin for p in started):
            return True
        if not self._was_still(at_s, now_s, *(n.first.namespace for n in before.needs.values())):
            return True
        is_awaited = any(p.ends_s for p in self._moments[-1].pods)
        if now_s > due_s and not is_awaited:
            self.broken(4, at_s, f"{pod.name} was evicted, and nothing started in its room")
        return now_s > due_s and not is_awaited

    def _check_emptied(self, now_s, eviction):
        """A move ends with its node empty or a waiting pod started, unless a replacement fails."""
        at_s, pod, moment = eviction.at_s, eviction.pod, self._moments[-1]
        waited = {each.uid for each in eviction.before.pods if not each.node}
        if not any(each.node == pod.node for each in moment.pods):
            return True
        # A pod that was stopping then is made again later, and may rank higher.
        owed = [p.owner for p in eviction.before.pods if p.ends_s and p.owner != pod.owner]
        started = (each for t, each in self._bound.values() if t > at_s)
        if any(p.uid in waited or (p.node == pod.node and p.owner in owed) for p in started):
            return True
        if not self._was_still(at_s, now_s, *(each.namespace for each in moment.pods)):
            return True
        is_unsettled = any(each.ends_s or not each.is_ready for each in moment.pods if each.node)
        if now_s - self._evictions[-1].at_s > _TURN_S and not is_unsettled:
            self.broken(4, at_s, f"{pod.name} was moved, and its node is neither empty nor used")
            return True
        return False

    def _check_victim(self, eviction):
        at_s, pod, before, reason = eviction.at_s, eviction.pod, eviction.before, eviction.reason
        queue, lately = before.queues.get(pod.namespace), self._lately(at_s)
        needs = [need for then in lately for need in then.needs.values()]
        if eviction.is_forced and queue is None and not pod.is_guest:
            self.broken(2, at_s, f"{pod.name} is in no queue, and its budget did not hold")
        if reason == "Repacked":
            self._check_move(eviction)
        if reason not in _FOR_ROOM:
            return
        members = self._moments[-1].members.get(pod.group, ()) if pod.segment else ()
        left = {each.uid for each in members if each.segment == pod.segment}
        if left & {each.uid for each in before.running} and self._was_still(at_s, at_s + 1):
            self.broken(5, at_s, f"{pod.name} was evicted without the rest of its segment")
        if all(
            self._is_hindered(need.first.namespace, at_s - 1, at_s, surely=True) for need in needs
        ):
            self.broken(4, at_s, f"{pod.name} was evicted for no pod that could start")
        if pod.is_guest:
            return
        if any(then.may_give_way(pod, self._epoch_s + at_s + _BLUR_S) for then in lately):
            return
        # Evictions that are decided one after another are sent at once.
        around = [*lately, *(then for _, then in self._between(at_s, at_s + 1))]
        if reason == "Reclaimed" and not any(map(_may_reclaim, around)):
            self.broken(4, at_s, f"{pod.name} was reclaimed, and nobody had a right to its cards")
        if reason == "Reclaimed" and queue is None:
            outranks = all(need.first.priority < pod.priority for need in needs)
            if outranks or before.is_exempt(pod):
                self.broken(2, at_s, f"{pod.name} is in no queue, and was exempt from this reclaim")
        is_ruined = before.is_short(pod.group) or (pod.segment and not before.is_useful(pod))
        if queue is None or is_ruined:
            return  # the rest of a group or a segment follows its first victim
        ran_s = at_s - self._bound.get(pod.uid, (at_s,))[0]
        if reason == "Reclaimed" and ran_s + _BLUR_S < queue["minRuntimeSeconds"]:
            self.broken(2, at_s, f"{pod.name} was reclaimed after only {ran_s:.0f} s")
        is_still = self._was_still(at_s - 1, at_s)  # else `serve` may have seen an earlier moment
        for depth, each in enumerate(before.lineages[pod.namespace]):
            insiders = [need.first for need in needs if need.first.namespace in each["below"]]
            by_own = reason == "Preempted" and any(p.priority > pod.priority for p in insiders)
            used = max(then.used(each) for then in ([before] if is_still else lately))
            is_within = used <= each["guaranteed"] - EPSILON * (used % 1 > 0)
            if is_within and not (by_own or (depth and insiders)):
                self.broken(3, at_s, f"{pod.name} was evicted, with its queue within its guarantee")

    def _check_move(self, eviction):
        pod = eviction.pod
        for earlier in self._evictions:
            if earlier is eviction:
                break
            if earlier.reason == "Repacked" and earlier.pod.owner == pod.owner:
                known = {each.uid for each in earlier.before.pods}
                since = self._between(earlier.at_s, eviction.at_s)
                new = (p for _, then in since for p in then.pods if p.uid not in known)
                if not any(p.owner == pod.owner and p.is_ready for p in new):
                    self.broken(4, eviction.at_s, f"{pod.name} was moved after a move had failed")

    def _check_stillness(self, now_s):
        """With nothing changing, no pod's replacements go on being evicted."""
        since_s = max([*self._changes, *(until_s for _, until_s in self._outages)])
        recent = [each for each in self._evictions if each.at_s > since_s]
        for owner in {each.pod.labels.get("app") for each in recent}:
            own = [each for each in recent if each.pod.labels.get("app") == owner]
            size = sum(p.labels.get("app") == owner and not p.ends_s for p in own[0].before.pods)
            if len(own) > 3 * size + 1:
                self.broken(4, now_s, f"{owner} is evicted again and again, with no change")

    # Looking back.

    def _read(self, raw):
        key = raw["metadata"]["uid"], raw["metadata"]["resourceVersion"]
        return self._tenants.get(key) or self._tenants.setdefault(key, Tenant(raw))

    def _between(self, from_s, until_s):
        first = max(bisect.bisect_right(self._times, from_s) - 1, 0)
        last = bisect.bisect_right(self._times, until_s)
        return [(max(self._times[i], from_s), self._moments[i]) for i in range(first, last)]

    def _lately(self, at_s):
        """The moments that `serve` may take for the present."""
        begun = (from_s for from_s, until_s in self._outages if from_s <= at_s <= until_s + _BLUR_S)
        return [moment for _, moment in self._between(min([at_s, *begun]) - _BLUR_S, at_s)]

    def _is_hindered(self, namespace, from_s, until_s, *, surely=False):
        spells = [(a, b) for name, a, b in self._hindrances if name == namespace]
        if surely:
            pods = self._between(from_s, until_s)[0][1].pods
            born = [
                p.created_s - self._epoch_s for p in pods if p.namespace == namespace and not p.node
            ]
            return any(a + 1 < min(born, default=0) and until_s < b - 71 for a, b in spells)
        return any(a <= until_s and from_s <= b for a, b in spells)

    def was_out(self, from_s, until_s):
        return any(a <= until_s and from_s - _BLUR_S <= b for a, b in self._outages)

    def _was_still(self, from_s, until_s, *namespaces):
        return not (
            any(from_s - _BLUR_S <= at_s <= until_s for at_s in self._changes)
            or self.was_out(from_s, until_s)
            or any(self._is_hindered(each, from_s, until_s) for each in namespaces)
        )

    def _held(self, now_s, for_s, condition, namespace=None):
        """Whether it has been true for so long, not counting the time that `serve` was out."""
        if not condition(now_s, self._moments[-1]):
            return False
        from_s = now_s - for_s - _BLUR_S
        for began_s, until_s in sorted(self._outages, key=lambda each: -each[1]):
            if until_s > from_s:
                from_s -= min(until_s, now_s) - began_s
        if from_s < 0 or self._is_hindered(namespace, from_s, now_s):
            return False
        return all(condition(*each) for each in self._between(from_s, now_s))


def _is_ahead(moment, other, need):
    """Whether it may go first. Between teams and users, that is for their past use to say."""
    if moment.queues and other.first.account != need.first.account:
        return not need.first.preempts or other.first.priority >= need.first.priority
    turn = -need.first.priority, need.since_s + _BLUR_S
    return (-other.first.priority, min(pod.created_s for pod in other.pods)) < turn


def _may_reclaim(moment):
    for need in moment.needs.values():
        lineage = moment.lineages.get(need.first.namespace, ())
        if moment.is_within(need, "inherited", surely=False):
            return True
        if any(queue.get("reclaim") == "FairShare" for queue in lineage):
            return True
    return False


def _is_waiting_in(raw, group):
    metadata = raw["metadata"]
    is_member = (metadata.get("namespace"), metadata.get("labels", {}).get("gpuctl.io/group"))
    return is_member == group and not raw["spec"].get("nodeName")
