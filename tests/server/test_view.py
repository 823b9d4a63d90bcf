"""`serve`'s books under shuffled, repeated and lost events, with an API server made of a dict."""

import asyncio
import contextlib
import copy
import json

import pytest
from freezegun import freeze_time
from hypothesis import given
from hypothesis import strategies as st

from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.core.policies import Policies
from gpuctl.errors import RunError
from gpuctl.kube.client import ApiError
from gpuctl.objects.meta import Loose, typed
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod
from gpuctl.server.extender.bind import Binder
from gpuctl.server.extender.filter import Filter
from gpuctl.server.leadership import Tenure
from gpuctl.server.view import ClusterView
from tests.testbed import auditor, specs


class Rig:
    """Only the faults are fake: `tests/cluster` checks these same rules against Kubernetes."""

    def __init__(self, **cards_by_node):
        self.cards = {name: specs.devices(name, *shape) for name, shape in cards_by_node.items()}
        self.pods, self.events, self.late = {}, [], []
        self.fault, self.version = None, 0
        self.restart()

    def restart(self):
        self.view = self.rebuilt()
        self.filter = Filter(self.view, 10)
        self.binder = Binder(self, self.view, lambda: True)
        self.events.clear()

    def rebuilt(self):
        view = ClusterView(Policies())
        for name, cards in self.cards.items():
            describe(view, name, cards)
        for each in self.pods.values():
            view.set_pod(typed(each, Pod, ""))
        return view

    def store(self, pod):
        self.version += 1
        pod["metadata"]["resourceVersion"] = str(self.version)
        self.pods[pod["metadata"]["name"]] = pod
        self.events.append(copy.deepcopy(pod))
        return typed(pod, Pod, "")

    def create(self, name, **written):
        self.delete(name)
        pod = specs.pod(name, **written)
        pod["metadata"]["uid"] = f"{name}-{self.version}"
        return self.store(pod)

    def delete(self, name):
        if gone := self.pods.pop(name, None):
            self.events.append(gone["metadata"]["uid"])

    def deliver(self, most=10**6, times=1):
        due, self.events[:] = self.events[:most], self.events[most:]
        for event in [each for each in due for _ in range(times)]:
            self.view.forget(event) if isinstance(event, str) else self.view.set_pod(
                typed(event, Pod, "")
            )

    def land(self, binding):
        meta, pod = binding["metadata"], self.pods.get(binding["metadata"]["name"])
        if pod is None:
            raise ApiError(404, "gone")
        if any(pod["metadata"][key] != meta[key] for key in ("uid", "resourceVersion")):
            raise ApiError(409, "conflict")
        pod["spec"]["nodeName"] = binding["target"]["name"]
        pod["metadata"]["annotations"] |= meta["annotations"]
        self.store(pod)

    async def request(self, method, path, body, **_):
        if method == "PATCH":
            if (pod := self.pods.get(path.rpartition("/")[2])) is None:
                raise ApiError(404, "gone")
            self.store(pod)
            return json.dumps(pod).encode()
        fault, self.fault = self.fault, None
        if fault == "late":
            self.late.append(body)
        elif fault != "refused":
            self.land(body)
        if fault:
            raise ApiError(403 if fault == "refused" else 504, fault)
        return b""

    async def find(self, path, kind):
        pod = self.pods.get(path.rpartition("/")[2])
        return pod and typed(pod, kind, "")

    def bind(self, pod, node):
        try:
            asyncio.run(self.binder.bind("default", pod.metadata.name, pod.uid, node))
        except RunError as error:
            return str(error)
        return None

    def schedule(self, pod):
        nodes = self.filter.filter(pod, list(self.cards)).nodes
        return bool(nodes) and self.bind(pod, nodes[0]) is None

    def overbooked(self):
        gpunodes = [specs.gpunode(name, cards) for name, cards in self.cards.items()]
        return auditor.overbooked(list(self.pods.values()), gpunodes)


def describe(view, name, cards):
    view.set_node(
        name,
        typed(specs.node(name, cards), NodeObject, ""),
        typed(specs.gpunode(name, cards), Loose, ""),
    )


def books(view):
    return {booking.uid: booking for booking in view.ledger.bookings()}


SOFT = {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}


def test_of_three_pods_that_passed_filter_only_two_bind_1():
    rig = Rig(a=(1, 24576), b=(1, 24576))
    pods = [rig.create(f"p{n}", memory="12Gi", **SOFT) for n in range(3)]
    assert [sorted(rig.filter.filter(pod, ["a", "b"]).nodes) for pod in pods] == [["a", "b"]] * 3
    assert [rig.bind(pod, "a") is None for pod in pods] == [True, True, False]
    assert rig.filter.filter(pods[2], ["a", "b"]).nodes == ["b"]


def test_a_failed_bind_leaves_nothing_behind_3_13():
    rig = Rig(a=(1,))
    first, version = rig.create("p", memory="10Gi"), rig.version
    rig.filter.filter(first, ["a"])
    assert rig.version == version
    rig.fault = "refused"
    assert rig.bind(first, "a") == "refused"
    assert rig.schedule(rig.create("q", memory="10Gi"))
    assert not rig.schedule(first)


def test_a_pod_holds_its_share_until_it_is_terminal_5_17_36():
    rig = Rig(a=(1,))
    assert rig.schedule(rig.create("old", memory="12Gi"))
    rig.pods["old"]["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    rig.restart()
    assert not rig.schedule(replacement := rig.create("new", memory="12Gi"))
    rig.store(rig.pods["old"] | {"status": {"phase": "Succeeded"}})
    rig.deliver()
    assert rig.schedule(replacement)
    rig.delete("old")
    rig.deliver()
    assert rig.view.ledger.books("a").use("GPU-a-0").memory_mib == 12288


def test_bind_books_the_node_that_it_is_given_9():
    rig = Rig(a=(1,), b=(1,))
    pod = rig.create("p", memory="1Gi")
    other = {"a": "b", "b": "a"}[rig.filter.filter(pod, ["a", "b"]).nodes[0]]
    assert rig.bind(pod, other) is None
    assert auditor.record_of(rig.pods["p"])["main"][0]["uuid"] == f"GPU-{other}-0"


def test_ownership_is_by_uid_and_events_count_once_14_37():
    rig = Rig(a=(1,))
    rig.create("web-0", memory="4Gi")
    assert rig.schedule(rig.create("web-0", memory="5Gi"))
    rig.deliver(times=3)
    assert rig.view.ledger.books("a").use("GPU-a-0").memory_mib == 5120


def test_nodes_and_cards_that_change_33_34_40():
    rig = Rig(a=(2,))
    assert all(rig.schedule(rig.create(name)) for name in ("p", "q"))
    rig.cards["a"] = [rig.cards["a"][1] | {"index": 0}]
    rig.restart()
    assert not rig.schedule(rig.create("r", memory="1Mi"))
    assert [(o.uuid, len(o.pods)) for o in overbookings(rig.view.ledger.books("a"))] == [
        ("GPU-a-0", 1)
    ]
    rig.view.set_node("a", None, None)
    assert list(rig.view.ledger.nodes()) == []


def test_a_running_pod_without_a_record_blocks_its_node_49():
    rig = Rig(a=(2,))
    assert rig.schedule(rig.create("original", memory="1Gi"))
    rig.create(
        "copy",
        memory="1Gi",
        nodeName="a",
        annotations=dict(rig.pods["original"]["metadata"]["annotations"]),
    )
    rig.store(rig.pods["copy"] | {"status": {"phase": "Running"}})
    rig.deliver()
    assert rig.filter.filter(rig.create("p", memory="1Gi"), ["a"]).outcome == "unsettled"


_steps = st.tuples(
    st.sampled_from(
        [
            "create",
            "create",
            "filter",
            "bind",
            "bind",
            "delete",
            "end",
            "deliver",
            "relist",
            "land",
            "tick",
        ]
    ),
    st.integers(0, 5),
    st.sampled_from([None, None, "refused", "late", "landed"]),
)


@given(st.lists(_steps, max_size=60))
def test_the_invariants_hold_under_any_order_of_events(steps):
    with freeze_time() as clock:
        rig = Rig(a=(2,), b=(1,))

        def tick():
            clock.tick(11)
            rig.view.lapse()
            asyncio.run(rig.binder.settle())

        for action, number, fault in steps:
            name = f"p{number}"
            raw = rig.pods.get(name)
            waiting = (
                raw
                and "nodeName" not in raw["spec"]
                and "status" not in raw
                and typed(raw, Pod, "")
            )
            if action == "create":
                rig.create(name, memory=f"{5 + 2 * number}Gi")
            elif action == "filter" and waiting:
                with contextlib.suppress(RunError):
                    rig.filter.filter(waiting, ["a", "b"])
            elif action == "bind" and waiting:
                rig.fault = fault
                rig.bind(waiting, "ab"[number % 2])
                rig.fault = None
            elif action == "delete":
                rig.delete(name)
            elif action == "end" and raw:
                rig.store(raw | {"status": {"phase": "Failed"}})
            elif action == "deliver":
                rig.deliver(number, times=2)
            elif action == "relist":  # the events in the gap are lost, and deletions inferred
                live = {pod["metadata"]["uid"] for pod in rig.pods.values()}
                seen = {*rig.view.labels, *(u for u, e in rig.view.unplaced.items() if e.watched)}
                rig.events[:] = [*copy.deepcopy(list(rig.pods.values())), *(seen - live)]
                rig.deliver()
            elif action == "land" and rig.late:
                with contextlib.suppress(ApiError):
                    rig.land(rig.late.pop(number % len(rig.late)))
            elif action == "tick":
                tick()
            assert rig.overbooked() == []

        for _ in range(2):  # every wait ends
            tick()
            rig.deliver()
        assert rig.view.claims == {}
        assert books(rig.view) == books(rig.rebuilt())


@pytest.mark.parametrize(("holder", "active"), [("me_1", True), ("me-too_1", False), ("", False)])
def test_a_replica_is_active_only_while_no_other_can_have_the_lease_18(holder, active):
    def lease(renewed):
        return Loose(
            spec={"holderIdentity": holder, "renewTime": renewed, "leaseDurationSeconds": 15}
        )

    tenure = Tenure("me")
    tenure.see(lease("first"), 100)
    assert tenure.until < 100  # that may have been written long ago
    tenure.see(lease("second"), 102)
    tenure.see(lease("second"), 200)
    assert tenure.until == (110 if active else float("-inf"))
