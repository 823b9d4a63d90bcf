"""`serve` behind a real kube-scheduler and API server. The nodes have no kubelets."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuctl.kube import paths
from tests.testbed import auditor, specs
from tests.testbed.proxy import FaultyApi
from tests.testbed.replicas import NAMESPACE, Replica
from tests.testbed.specs import devices, pod
from tests.testbed.waiting import eventually
from tests.testbed.world import check_invariants


@pytest.fixture(scope="module")
def cluster(new_cluster):
    made = new_cluster()
    made.install_crds()
    for name, value in (("low", 1), ("urgent", 1000)):
        made.post(
            "/apis/scheduling.k8s.io/v1/priorityclasses",
            {"metadata": {"name": name}, "value": value},
        )
    return made


@pytest.fixture(scope="module")
def api(cluster):
    with FaultyApi(cluster) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def running(cluster, api):
    return cluster.schedule_with(cluster.serve("--kubeconfig", api.kubeconfig, "--hold-seconds", 2))


@pytest.fixture
def serve(cluster, api, running):
    yield running
    api.heal()
    if running.running:
        check_invariants(cluster, running)
    for collection in (paths.pods("default"), paths.nodes(), paths.gpunodes(), BUDGETS):
        cluster.delete(collection)
    eventually(
        lambda: (
            not running.running
            or running.metric("gpuctl_card_pods") == 0 == running.metric("gpuctl_card_in_service")
        )
    )


BUDGETS = paths.path("/apis/policy/v1", "poddisruptionbudgets", "default")


def add_nodes(cluster, serve, **shapes):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: cluster.add_node(name, devices(name, *shapes[name])), shapes))
    eventually(lambda: serve.metric("gpuctl_card_in_service") == sum(s[0] for s in shapes.values()))


def run_pod(cluster, name, **written):
    cluster.create_pod(pod(name, **written))
    return cluster.record(name)["containers"]["main"][0]["uuid"]


def call(serve, verb, **body):
    reply = serve.http("POST", f"/scheduler/{verb}", body)
    assert reply.status == 200
    return reply.json()


def bound_pods(cluster):
    return [each for each in cluster.items(paths.pods("default")) if each["spec"].get("nodeName")]


def test_a_burst_fills_every_card_and_the_rest_is_told_why(cluster, serve):
    add_nodes(cluster, serve, a=(4,), b=(4,))
    refused = serve.metric("gpuctl_binds_total", result="refused")
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(cluster.create_pod, (pod(f"burst-{n}", memory="6Gi") for n in range(17))))
    eventually(lambda: len(bound_pods(cluster)) == 16)
    (left,) = {f"burst-{n}" for n in range(17)} - {
        p["metadata"]["name"] for p in bound_pods(cluster)
    }
    assert "has 4096 MiB free, 2048 MiB short" in cluster.why_waiting(left)
    assert "2048 MiB short" in " ".join(cluster.gpuctl("explain", left).stdout.split())
    assert serve.metric("gpuctl_binds_total", result="refused") == refused


def test_a_soft_preference_is_honoured(cluster, serve):
    add_nodes(cluster, serve, a=(1,), b=(1,))
    run_pod(cluster, "first", memory="1Gi", nodeSelector={"kubernetes.io/hostname": "a"})
    term = {
        "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["b"]}]
    }
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]
    }
    assert (
        run_pod(cluster, "picky", memory="1Gi", affinity={"nodeAffinity": preferred}) == "GPU-b-0"
    )


def test_room_that_only_gpuctl_sees_wakes_the_pod_once(cluster, serve):
    add_nodes(cluster, serve, a=(1,))
    cluster.gpuctl("cordon", "a", "--gpu", 0, "--reason", "fan is loud")
    eventually(lambda: serve.metric("gpuctl_card_in_service") == 0)
    wakes = serve.metric("gpuctl_wakes_total")
    cluster.create_pod(pod("patient", memory="1Gi"))
    assert "fan is loud" in cluster.why_waiting("patient")
    cluster.gpuctl("uncordon", "a", "--gpu", 0)
    cluster.record("patient")
    assert serve.metric("gpuctl_wakes_total") == wakes + 1


def test_an_abandoned_hold_lapses(cluster, serve):
    add_nodes(cluster, serve, a=(1,))
    ghost = cluster.create_pod(pod("ghost", schedulerName="nobody"))
    assert call(serve, "filter", Pod=ghost, NodeNames=["a"])["NodeNames"] == ["a"]
    assert run_pod(cluster, "real") == "GPU-a-0"


def test_errors_travel_in_the_body(cluster, serve):
    add_nodes(cluster, serve, a=(1,))
    reply = call(serve, "bind", PodName="none", PodNamespace="default", PodUID="u", Node="a")
    assert reply == {"Error": "pod default/none is gone"}
    assert "unreadable" in call(serve, "filter", Pod="nonsense")["Error"]
    choosy = cluster.create_pod(
        pod("choosy", schedulerName="nobody", annotations={"gpuctl.io/model": "H100"})
    )
    reply = call(serve, "filter", Pod=choosy, Nodes={"items": [cluster.get(paths.nodes("a"))]})
    assert (reply["Nodes"], list(reply["FailedAndUnresolvableNodes"])) == ({"items": []}, ["a"])


@pytest.mark.parametrize("fault", [409, 429, 500, "lands", "held"])
def test_a_binding_that_fails_or_lands_late_neither_leaks_nor_doubles(cluster, api, serve, fault):
    add_nodes(cluster, serve, a=(2,))
    api.fail("/binding", fault)
    cards = {run_pod(cluster, name, memory="10Gi") for name in ("first", "second")}
    assert (len(cards), api.pending) == (2, 0)
    assert api.release_held() == [409] * (fault == "held")


def test_a_deletion_in_a_gap_of_the_watch_is_noticed(cluster, api, serve):
    add_nodes(cluster, serve, a=(1,))
    run_pod(cluster, "old")
    check_invariants(cluster, serve)
    api.deaf = True
    cluster.delete(paths.pods("default", "old"))
    cluster.create_pod(pod("new"))
    cluster.why_waiting("new")
    api.expire_watches()
    api.heal()
    cluster.record("new")


def test_a_restart_loses_nothing_and_voids_bindings_in_flight(cluster, api, serve):
    add_nodes(cluster, serve, a=(2,))
    run_pod(cluster, "kept", memory="10Gi")
    late = cluster.create_pod(pod("late", memory="10Gi", schedulerName="nobody"))["metadata"]
    api.deaf = True
    api.fail("/binding", "held")
    api.fail("/pods/late", 500, times=1000)
    assert call(
        serve, "bind", PodName="late", PodNamespace="default", PodUID=late["uid"], Node="a"
    )["Error"]
    serve.kill()
    serve.start()
    eventually(lambda: "cannot touch" in serve.log)
    assert "not ready" in call(serve, "filter", Pod=pod("early"), NodeNames=["a"])["Error"]
    api.heal()
    serve.ready()
    run_pod(cluster, "next", memory="10Gi")
    assert api.release_held() == [409]


def test_the_api_server_restarts(cluster, serve):
    add_nodes(cluster, serve, a=(2,))
    first = run_pod(cluster, "before")
    cluster.sh("stop", "apiserver")
    cluster.sh("start", "apiserver")
    assert run_pod(cluster, "after") != first


def leaving(cluster):
    return sorted(
        p["metadata"]["name"]
        for p in cluster.items(paths.pods("default"))
        if "deletionTimestamp" in p["metadata"]
    )


def fragment(cluster, serve, **labels):
    add_nodes(cluster, serve, a=(3, 22500))
    for number in range(3):
        written = {"memory": "12000Mi", "terminationGracePeriodSeconds": 600, "labels": labels}
        run_pod(cluster, f"low-{number}", priorityClassName="low" if number else "", **written)
        cluster.patch(
            paths.pods("default", f"low-{number}") + "/status",
            {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}},
        )


def test_fragmentation_evicts_exactly_one_pod_and_keeps_the_room(cluster, serve):
    fragment(cluster, serve)
    cluster.create_pod(pod("urgent", memory="20000Mi", priorityClassName="urgent"))
    assert eventually(lambda: leaving(cluster)) == ["low-0"]
    card = cluster.record("low-0")["containers"]["main"][0]["uuid"]
    assert run_pod(cluster, "opportunist", memory="9000Mi") != card
    cluster.delete(paths.pods("default", "low-0"))
    assert cluster.record("urgent")["containers"]["main"][0]["uuid"] == card
    assert leaving(cluster) == []


def test_preemption_respects_budgets_and_never(cluster, serve):
    fragment(cluster, serve, app="guarded")
    spec = {"minAvailable": 3, "selector": {"matchLabels": {"app": "guarded"}}}
    cluster.post(BUDGETS, {"metadata": {"name": "b"}, "spec": spec})
    eventually(lambda: cluster.get(f"{BUDGETS}/b")["status"]["currentHealthy"] == 3)
    polite = {"metadata": {"name": "polite"}, "value": 2000, "preemptionPolicy": "Never"}
    cluster.post("/apis/scheduling.k8s.io/v1/priorityclasses", polite)
    for name in ("polite", "urgent"):
        eventually(
            lambda name=name: cluster.create_pod(
                pod(f"{name}-2", memory="20000Mi", priorityClassName=name)
            )
        )
        cluster.why_waiting(f"{name}-2")
    drain = cluster.gpuctl("drain", "a", "--gpu", 2, "--force", "--timeout", 1, check=False)
    assert (
        drain.returncode,
        "waits for its disruption budget" in drain.stdout,
        leaving(cluster),
    ) == (1, True, [])
    cluster.gpuctl("uncordon", "a", "--gpu", 2)
    cluster.delete(f"{BUDGETS}/b")
    assert len(eventually(lambda: leaving(cluster))) == 1
    cluster.delete(paths.pods("default", "polite-2"))
    cluster.delete(paths.pods("default", leaving(cluster)[0]))
    cluster.record("urgent-2")


def test_the_preempt_verb_takes_its_victims_from_one_card(cluster, serve):
    def fill():
        """By name, each pod's card. Victims that the verb has named are taken to be leaving."""
        cluster.delete(paths.pods("default"))
        eventually(lambda: serve.metric("gpuctl_card_pods") == 0 == serve.metric("gpuctl_claims"))
        slow = {"memory": "8Gi", "terminationGracePeriodSeconds": 600}
        return {f"v{n}": run_pod(cluster, f"v{n}", **slow) for n in range(4)}

    add_nodes(cluster, serve, a=(2,))
    for proposes_one_of_each in (False, True):
        uids = {cluster.pod(name)["metadata"]["uid"]: card for name, card in fill().items()}
        check_invariants(cluster, serve)
        by_card = {card: uid for uid, card in uids.items()} if proposes_one_of_each else {}
        asker = cluster.create_pod(
            pod("asker", memory="16Gi", priorityClassName="urgent", schedulerName="nobody")
        )
        # Nobody is evicted for a pod that the watch has not shown.
        eventually(lambda: serve.metric("gpuctl_pending_pods", reason="untried") == 1)
        reply = call(
            serve,
            "preempt",
            Pod=asker,
            NodeNameToMetaVictims={"a": {"Pods": [{"UID": u} for u in by_card.values()]}},
        )
        chosen = [uids[each["UID"]] for each in reply["NodeNameToMetaVictims"]["a"]["Pods"]]
        assert len(chosen) == 2 and len(set(chosen)) == 1

    cards = fill()
    cluster.create_pod(pod("urgent", memory="16Gi", priorityClassName="urgent"))
    victims = eventually(lambda: len(leaving(cluster)) >= 2 and leaving(cluster))
    for name in victims:
        cluster.delete(paths.pods("default", name))
    assert {cards[name] for name in victims} == {
        cluster.record("urgent")["containers"]["main"][0]["uuid"]
    }
    assert leaving(cluster) == []


def test_the_one_free_card_among_500_nodes_is_found_at_once(cluster, serve):
    add_nodes(cluster, serve, **{f"n{n}": (2, 16384 if n == 377 else 8192) for n in range(500)})
    eventually(
        lambda: run_pod(
            cluster, "warm", memory="1Gi", nodeSelector={"kubernetes.io/hostname": "n499"}
        )
    )
    assert run_pod(cluster, "needle", memory="12Gi").startswith("GPU-n377-")
    assert cluster.events("needle", "FailedScheduling") == []


def test_the_controller_judges_by_its_own_clock_and_a_standby_takes_over(cluster, serve):
    quick = ("--grace-seconds", 2, "--leader-lease-seconds", 3)
    controllers = [cluster.controller(*quick).ready() for _ in range(2)]
    eventually(lambda: sum(each.metric("gpuctl_controller_leading") for each in controllers) == 1)
    cluster.add_node("a", devices("a"))
    lease = paths.leases(NAMESPACE, "node.a")
    cluster.post(
        paths.leases(NAMESPACE),
        {"metadata": {"name": "node.a", "labels": {"gpuctl.io/heartbeat": "true"}}},
    )
    beats = iter(range(10**6))

    def ready_while(beating):
        if beating:
            cluster.patch(lease, {"spec": {"renewTime": f"1999-01-01T00:00:00.{next(beats):06}Z"}})
        return cluster.get(paths.gpunodes("a"))["status"]["conditions"][0]["status"] == "True"

    eventually(lambda: not ready_while(False) and serve.metric("gpuctl_card_in_service") == 0)
    cluster.create_pod(pod("waits"))
    assert "agent" in cluster.why_waiting("waits")
    next(each for each in controllers if each.metric("gpuctl_controller_leading")).kill()
    eventually(lambda: ready_while(True) and cluster.pod("waits")["spec"].get("nodeName"))
    eventually(lambda: not ready_while(False))
    assert serve.metric("gpuctl_card_pods") == 1
    cluster.delete(paths.nodes("a"))
    eventually(lambda: cluster.find(paths.gpunodes("a")) is None and cluster.find(lease) is None)
    cluster.delete(paths.pods("default"))
    assert [each.stop() for each in controllers if each.running] == [0]


def test_a_paused_leader_that_wakes_binds_nothing(cluster, serve):
    add_nodes(cluster, serve, a=(1,))
    assert serve.stop() == 0
    cluster.restart_scheduler({})
    if cluster.find(paths.namespaces(NAMESPACE)) is None:
        cluster.add_namespace(NAMESPACE)
    one = Replica(cluster, "one")
    eventually(one.is_active)
    other = Replica(cluster, "other")
    other.serve.ready()
    stale = cluster.create_pod(specs.pod("stale", memory="10Gi", schedulerName="nobody"))
    assert "standby" in call(other.serve, "filter", Pod=stale, NodeNames=["a"])["Error"]
    assert call(one.serve, "filter", Pod=stale, NodeNames=["a"])["NodeNames"] == ["a"]
    one.pause()
    run_pod(cluster, "winner", memory="10Gi")
    one.resume()
    bind = {
        "PodName": "stale",
        "PodNamespace": "default",
        "PodUID": stale["metadata"]["uid"],
        "Node": "a",
    }
    assert "standby" in call(one.serve, "bind", **bind)["Error"]
    other.scheduler.kill()
    eventually(lambda: one.revive() or one.is_active())
    assert "does not fit" in call(one.serve, "bind", **bind)["Error"]
    assert auditor.overbooked(cluster.items(paths.pods()), cluster.items(paths.gpunodes())) == []
