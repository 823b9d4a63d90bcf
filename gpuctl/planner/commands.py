"""The shell commands that carry out an action. What no command can do is a comment."""

import json
import shlex
from collections.abc import Iterable, Iterator
from itertools import groupby
from urllib.parse import quote

from gpuctl.core.model.booking import Booking
from gpuctl.core.model.inventory import GPUCTL
from gpuctl.objects import names
from gpuctl.objects.capacity import ZONE
from gpuctl.planner.actions import SHARE, Action
from gpuctl.planner.carry_out import FleetPlan
from gpuctl.planner.fleet import Fleet
from gpuctl.planner.machines import KARPENTER_POOL
from gpuctl.planner.patches import Patch
from gpuctl.report.holdings import owner_of, pool_of
from gpuctl.text import printable

STEERING_TAINT = f"{names.PREFIX}plan"
"""Soft, so that it bars no pod. While one node alone lacks it, schedulers choose that node."""
_STEER = f"{STEERING_TAINT}=elsewhere:PreferNoSchedule"
_PLUGIN_LABEL = "nvidia.com/gpu.deploy.device-plugin"
_WAIT = "--timeout=30m"


def _word(text: str) -> str:
    return shlex.quote(printable(text))


def _comment(text: str) -> str:
    return f"# {printable(text)}"


def nodes_to_adopt(fleet: Fleet, plan: FleetPlan) -> list[str]:
    """Those of today's that end up with a share, and the new ones that are copies of such."""
    demand, where = fleet.demand, {**fleet.homes, **{each.uid: each for each in plan.bookings}}
    in_use = {booking.node for booking in where.values() if booking.grants}
    copies = (
        n
        for n, o in plan.draft.bought.items()
        if o.like in demand.adopting and o.node.system == GPUCTL
    )
    return [*sorted(demand.adopting & in_use), *copies]


class Script:
    def __init__(self, fleet: Fleet, plan: FleetPlan, patches: Iterable[Patch]) -> None:
        self._fleet, self._plan, self._patches = fleet, plan, list(patches)
        self._pods, self._adopting = fleet.snapshot.state.pods, nodes_to_adopt(fleet, plan)
        self._variables = {name: f"NEW_{n}" for n, name in enumerate(plan.draft.bought, 1)}

    def commands(self, action: Action) -> list[str]:
        lines = [line for name in action.added for line in self._add(name)]
        lines += (f"kubectl cordon {self._node(name)}" for name in action.removed)
        lines += self._share(action) if action.kind == SHARE else self._steered(action.moves)
        for name in action.removed:
            # It stops at any pod that has come since, if that has no owner or has local data.
            lines.append(f"kubectl drain {self._node(name)} --ignore-daemonsets {_WAIT}")
            lines.append(f"kubectl delete {self._node(name)}")
        if any(KARPENTER_POOL not in self._fleet.nodes[name].labels for name in action.removed):
            lines.append(_comment("Terminate those machines and shrink their pools."))
        return lines

    def _name(self, name: str, prefix: str = "") -> str:
        variable = self._variables.get(name)
        return f'"{prefix}${{{variable}:?}}"' if variable else _word(prefix + name)

    def _node(self, name: str) -> str:
        return self._name(name, "node/")

    def _add(self, name: str) -> Iterator[str]:
        offering = self._plan.draft.bought[name]
        node, price = offering.node, offering.price
        facts = (
            f"Add a {price.type} ({price.capacity_type})",
            (zone := node.labels.get(ZONE)) and f"in {zone}",
            (pool := pool_of(node)) and f"to the pool {pool}",
            offering.source.node
            and offering.source.node.name in self._fleet.nodes
            and f"set up like {offering.source.node.name}",
        )
        words = ", ".join(each for each in facts if isinstance(each, str) and each)
        yield _comment(f"{words}. Set {self._variables[name]} to its name.")
        yield f"kubectl wait --for=condition=Ready {self._node(name)} {_WAIT}"
        if name in self._adopting:
            yield from self._adopt(name, node.labels)

    def _adopt(self, name: str, labels: dict[str, str]) -> Iterator[str]:
        if _PLUGIN_LABEL in labels:
            yield f"kubectl label {self._node(name)} {_PLUGIN_LABEL}=false --overwrite"
        else:
            yield _comment(f"Stop the other device plugin on {name}.")
        yield f"gpuctl node adopt --probe -- {self._name(name)}"

    def _steered(self, moves: list[Booking]) -> Iterator[str]:
        """A scheduler knows none of the plan's rules, so each pod is steered to its node."""
        if not moves:
            return
        yield f"kubectl taint nodes --all {_STEER} --overwrite"
        for target, arriving in groupby(moves, key=lambda move: move.node):
            yield f"kubectl taint {self._node(target)} {STEERING_TAINT}-"
            for move in arriving:
                yield from self._evict(move.uid)
                yield from self._await_rollout(move.uid)
            yield f"kubectl taint {self._node(target)} {_STEER}"
        yield f"kubectl taint nodes --all {STEERING_TAINT}-"

    def _evict(self, uid: str) -> Iterator[str]:
        """Through the Eviction API, which keeps to disruption budgets."""
        pod = self._pods[uid]
        metadata = {"name": pod.name, "namespace": pod.namespace}
        body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata})
        path = f"/api/v1/namespaces/{quote(pod.namespace, '')}/pods/{quote(pod.name, '')}/eviction"
        yield f"printf %s {_word(body)} | kubectl create --raw {_word(path)} -f -"
        yield f"kubectl wait --for=delete {_word(f'pod/{pod.name}')} {_in(pod.namespace)} {_WAIT}"

    def _await_rollout(self, uid: str) -> Iterator[str]:
        pod = self._pods[uid]
        namespace, kind, name = (owner_of(pod) or "//").split("/", 2)
        if kind in ("Deployment", "StatefulSet"):
            workload = _word(f"{kind.lower()}/{name}")
            yield f"kubectl rollout status {workload} {_in(namespace)} {_WAIT}"
        else:
            yield _comment(f"Wait until the replacement of {pod.key} is ready.")

    def _share(self, action: Action) -> Iterator[str]:
        """Others' pods leave, empty nodes are adopted, the patches go in, and the rest follows."""
        fleet, resized = self._fleet, self._fleet.demand.resized
        first = next(
            (n for n, move in enumerate(action.moves) if move.uid in resized), len(action.moves)
        )
        early, late = (
            action.moves[:first],
            [m for m in action.moves[first:] if m.uid not in resized],
        )
        before = {move.uid for move in early}
        holders: dict[str, list[str]] = {name: [] for name in self._adopting if name in fleet.nodes}
        for uid, home in fleet.homes.items():
            if home.grants and home.node in holders and uid not in before:
                holders[home.node].append(uid)
        yield from self._steered(early)
        for name in (name for name, uids in holders.items() if not uids):
            yield from self._adopt(name, fleet.nodes[name].labels)
        for patch in self._patches:
            yield from self._patch(patch)
        last = {fleet.homes[move.uid].node for move in late}
        for name in (name for name, uids in holders.items() if uids and name not in last):
            yield from self._take_over(name, holders[name])
        yield from self._steered(late)
        for name in (name for name, uids in holders.items() if uids and name in last):
            yield from self._take_over(name, [uid for uid in holders[name] if uid in resized])
        for patch in self._patches:
            for pod in (pod for pod in patch.size.pods if pod.bound):
                if not patch.rolls and pod.bound and pod.bound.node not in holders:
                    yield from self._evict(pod.uid)
            yield from self._await_rollout(patch.size.pods[0].uid)

    def _take_over(self, name: str, uids: list[str]) -> Iterator[str]:
        """Empty a node of resized pods, of which a rollout may have taken some, and adopt it."""
        yield f"kubectl cordon {self._node(name)}"
        for uid in uids:
            pod = self._pods[uid]
            evict, wait = self._evict(uid)
            yield f"! kubectl get {_word(f'pod/{pod.name}')} {_in(pod.namespace)} || {evict}"
            yield wait
        yield from self._adopt(name, self._fleet.nodes[name].labels)
        yield f"kubectl uncordon {self._node(name)}"

    def _patch(self, patch: Patch) -> Iterator[str]:
        namespace, kind, name = patch.size.key
        if patch.body is None or patch.set_in:
            limits = f"{names.GPU}: 1 and {names.MEMORY}: {patch.size.memory_mib}Mi"
            container = f"the container {patch.size.container}"
            yield _comment(f"In {patch.set_in}, replace the GPU of {container} with {limits}.")
        else:
            body = _word(json.dumps({"spec": patch.body["spec"]}))
            yield f"kubectl patch {_word(f'{kind.lower()}/{name}')} {_in(namespace)} --patch {body}"


def _in(namespace: str) -> str:
    return _word(f"--namespace={namespace}")
