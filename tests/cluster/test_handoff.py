"""From a pod's limits to its containers' variables, on real kubelets.

`docs/testing.rst` explains the numbers in the names of tests.
"""

import json
import signal

import grpc
import pytest

from gpuctl.kube import paths
from tests.testbed import auditor
from tests.testbed.proxy import FaultyApi
from tests.testbed.relay import Relay
from tests.testbed.specs import container, pod
from tests.testbed.waiting import eventually
from tests.testbed.world import World, mixed, on_node, runs


@pytest.fixture(scope="module")
def running(new_cluster):
    return World(new_cluster(kubelets=2), ["4xt4", "dgx1-v100"])


@pytest.fixture
def world(running, cluster):
    yield running
    running.audit()
    running.clear()


@pytest.fixture
def cluster(running):
    return running.cluster


def bind_directly(cluster, spec, node, containers):
    """As a second chooser would, if one existed."""
    spec["spec"]["schedulerName"] = "nobody"
    made = cluster.create_pod(spec)["metadata"]
    record = {"version": 1, "podUID": made["uid"], "node": node, "containers": containers}
    binding = {
        "metadata": {"name": made["name"], "annotations": {auditor.RECORD: json.dumps(record)}},
        "target": {"kind": "Node", "name": node},
    }
    cluster.post(f"{paths.pods('default', made['name'])}/binding", binding)


def test_forty_pods_at_once_get_their_records_and_simulate_agrees(world, cluster):
    world.create(mixed(number, **on_node(1 + number % 2)) for number in range(40))
    for number in range(40):
        world.check_served(f"mixed-{number}")
    eventually(lambda: all(world.gpupod(f"mixed-{n}").get("state") == "Holding" for n in range(40)))
    assert world.serve.metric("gpuctl_binds_total", result="refused") == 0

    dump = cluster.kubectl("get", "nodes,gpunodes,pods", "-A", "-o", "json").stdout
    report = json.loads(cluster.gpuctl("simulate", "-", "-o", "json", text=dump).stdout)
    ledger = world.serve.http("GET", "/ledger").json()
    assert auditor.ledger_books(report["pods"]) == auditor.ledger_books(ledger["pods"])
    for node in report["nodes"]:
        for card in node["devices"]:
            booked = world.serve.metric("gpuctl_card_booked_memory_bytes", uuid=card["uuid"])
            assert booked == card["usedMemoryMiB"] * 2**20


def test_whole_cards_are_linked_and_shares_get_hints(world, cluster):
    hints = 'echo "$XLA_PYTHON_CLIENT_PREALLOCATE$TF_FORCE_GPU_ALLOW_GROWTH."; exec sleep 9999'
    cluster.create_pod(pod("pair", gpu=2))
    cluster.create_pod(pod("share", container(memory="4Gi") | {"command": ["sh", "-c", hints]}))
    world.check_served("pair")
    assert cluster.output("share") == "falsetrue."
    indexes = {card["uuid"]: card["index"] for card in world.cards(2)}
    one, other = (indexes[d["uuid"]] for d in cluster.record("pair")["containers"]["main"])
    assert world.status(2)["links"][one][other] == "NV2"


def test_pods_that_the_kubelet_rejects_or_loses_mislead_nobody(world, cluster):
    pods = [mixed(number, **on_node(1)) for number in range(10)]
    for number in range(6):
        pods.insert(2 * number, pod(f"greedy-{number}", memory="1Gi", cpu="999", nodeName="node-1"))
    world.create(pods)
    for attempt in range(3):  # one name, deleted and made again while it is being admitted
        cluster.delete(paths.pods("default", "again"))
        second = container("second", memory=f"{200 + attempt}Mi")
        cluster.create_pod(pod("again", container(memory="100Mi"), second, **on_node(1)))
        cluster.record("again")
    for name in [f"mixed-{number}" for number in range(10)] + ["again"]:
        world.check_served(name)
    eventually(lambda: all(world.phase(f"greedy-{number}") == "Failed" for number in range(6)))


def test_a_frozen_agent_holds_up_only_its_node_and_mixes_up_nothing(world, cluster):
    world.agents[1].signal(signal.SIGSTOP)
    try:
        for name, memory, node in (("a", "1000Mi", 1), ("b", "3000Mi", 1), ("c", "500Mi", 2)):
            cluster.create_pod(pod(name, memory=memory, **on_node(node)))
            cluster.record(name)
        world.check_served("c")
    finally:
        world.agents[1].signal(signal.SIGCONT)
    world.check_served("a")
    world.check_served("b")


@pytest.fixture
def relay(world, cluster):
    with Relay(cluster, 1) as made, world.agent_with(1, "--kubelet-dir", made.folder):
        made.register()
        world.await_node(1)
        yield made
    world.agents[1].start()
    world.await_node(1)


def test_a_new_agent_carries_on_between_two_calls_for_one_pod(world, cluster, relay):
    def restart(_):
        world.agents[1].kill()
        world.agents[1].start().ready()

    relay.before_allocate += [lambda _: None, restart, restart]
    cluster.create_pod(mixed(4, **on_node(1)))
    world.check_served("mixed-4")
    assert not relay.before_allocate


def test_a_pod_that_an_allocate_error_has_failed_misleads_nobody(world, cluster, relay):
    def fail(context):
        world.create(mixed(number, **on_node(1)) for number in (2, 3))
        for number in (2, 3):  # they are waiting at the kubelet when the first pod fails
            cluster.record(f"mixed-{number}")
        context.abort(grpc.StatusCode.UNAVAILABLE, "injected")

    relay.before_allocate += [lambda _: None, fail]
    cluster.create_pod(mixed(1, **on_node(1)))
    eventually(lambda: world.phase("mixed-1") == "Failed")
    assert "injected" in cluster.pod("mixed-1")["status"]["message"]
    world.check_served("mixed-2")
    world.check_served("mixed-3")


def test_the_hand_off_does_not_wait_for_the_agents_watch(world, cluster):
    cluster.kubectl("create", "serviceaccount", "deaf")
    grant = ("--clusterrole=cluster-admin", "--serviceaccount=default:deaf")
    cluster.kubectl("create", "clusterrolebinding", "deaf", *grant)
    token = cluster.kubectl("create", "token", "deaf").stdout.strip()
    names = [f"mixed-{number}" for number in range(5)]
    with FaultyApi(cluster, token) as api, world.agent_with(1, "--kubeconfig", api.kubeconfig):
        world.await_node(1)
        api.deaf = True
        world.create(mixed(number, **on_node(1)) for number in range(5))
        for name in names:
            world.check_served(name)
        assert cluster.items(paths.gpupods()) == []  # it has not heard of them yet
        api.deaf = False
        eventually(lambda: all(world.gpupod(name).get("state") == "Holding" for name in names))
    world.agents[1].start()
    world.await_node(1)


def test_an_agent_that_is_replaced_cleanly_fails_no_pod(world, cluster):
    agent = world.agents[1]
    cluster.create_pod(mixed(0, **on_node(1)))
    cluster.record("mixed-0")
    agent.signal(signal.SIGTERM)
    world.create(mixed(number, **on_node(1)) for number in (1, 2))
    assert agent.wait() == 0
    assert world.status(1)["conditions"][0]["reason"] == "AgentStopped"
    cluster.create_pod(mixed(3, **on_node(1)))
    cluster.why_waiting("mixed-3")
    assert "nodeName" not in cluster.pod("mixed-3")["spec"]
    agent.start()
    for number in range(4):
        world.check_served(f"mixed-{number}")


def test_a_record_that_overbooks_or_names_a_foreign_card_never_starts(world, cluster):
    cluster.create_pod(pod("honest", memory="12Gi", **on_node(1)))
    world.check_served("honest")
    taken = cluster.record("honest")["containers"]["main"][0]["uuid"]
    for name, uuid in (("double", taken), ("foreign", world.cards(2)[0]["uuid"])):
        devices = [{"uuid": uuid, "memoryMiB": 8192, "compute": 0}]
        bind_directly(cluster, pod(name, memory="8Gi"), "node-1", {"main": devices})
    for name, why in (("double", "are booked of"), ("foreign", "no such card")):
        eventually(lambda name=name: world.phase(name) == "Failed")
        assert why in cluster.events(name, "GpuRefused")[0]
        assert "containerID" not in cluster.pod(name)["status"]["containerStatuses"][0]
    assert world.phase("honest") == "Running"


def test_a_pod_with_a_node_name_is_booked_if_it_fits_and_replaced_if_not(world, cluster):
    cluster.create_pod(pod("pinned", memory="2Gi", nodeName="node-1"))
    world.check_served("pinned")
    owner = cluster.post(
        paths.path("/api/v1", "configmaps", "default"), {"metadata": {"name": "o"}}
    )
    huge = pod("huge", memory="20Gi", nodeName="node-1")
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "o", "controller": True}
    huge["metadata"]["ownerReferences"] = [reference | {"uid": owner["metadata"]["uid"]}]
    world.create([huge, pod("beside", memory="3Gi", **on_node(1))])
    world.check_served("beside")
    eventually(lambda: cluster.find(paths.pods("default", "huge")) is None)
    assert "use a nodeSelector" in cluster.events("huge", "GpuRefused")[0]
    assert "does not fit" in cluster.events("huge", "NotBooked")[0]


def test_a_running_pods_lost_record_is_restored(world, cluster):
    cluster.create_pod(pod("victim", memory="2Gi"))
    before = cluster.record("victim")["containers"]
    eventually(lambda: world.phase("victim") == "Running")
    for damage in (None, "{"):
        patch = {"metadata": {"annotations": {auditor.RECORD: damage}}}
        cluster.patch(paths.pods("default", "victim"), patch)
        eventually(
            lambda: (
                len(
                    cluster.pod("victim")["metadata"].get("annotations", {}).get(auditor.RECORD, "")
                )
                > 1
            )
        )
        assert cluster.record("victim")["containers"] == before


@pytest.mark.parametrize("blow", ["agent", "kubelet", "checkpoint", "node object"])
def test_running_pods_survive_and_the_node_returns_unaided(world, cluster, blow):
    names = ["mixed-0", "mixed-1", "mixed-2"]
    world.create(mixed(number, **on_node(1)) for number in range(3))
    eventually(lambda: all(world.phase(name) == "Running" for name in names))
    eventually(lambda: all(world.gpupod(name).get("state") == "Holding" for name in names))
    before, agent = runs(cluster, names), world.agents[1]
    registrations = agent.log.count("registered with the kubelet\n")
    if blow == "agent":
        agent.kill()
        agent.start()
    elif blow == "node object":
        node = cluster.get(paths.nodes("node-1"))
        cluster.delete(paths.nodes("node-1"))
        eventually(lambda: cluster.find(paths.gpunodes("node-1")) is None)
        cluster.post(
            paths.nodes(), {"metadata": {"name": "node-1", "labels": node["metadata"]["labels"]}}
        )
    else:
        if blow == "checkpoint":
            cluster.forget_device_plugins(1)
        else:
            cluster.sh("exec", "--node", 1, "sh", "-c", "kill -9 $(cat /run/kubelet.pid)")
    if blow != "node object":
        eventually(lambda: agent.log.count("registered with the kubelet\n") > registrations)
    world.await_node(1)
    cluster.create_pod(mixed(7, **on_node(1)))
    world.check_served("mixed-7")
    eventually(lambda: world.gpupod("mixed-7").get("state") == "Holding")
    assert runs(cluster, names) == before
    assert [world.gpupod(name)["state"] for name in names] == ["Holding"] * 3


def test_after_a_reboot_without_the_checkpoint_pods_get_their_own_cards_again(world, cluster):
    names = [f"mixed-{number}" for number in range(5)]
    world.create(mixed(number, **on_node(2)) for number in range(5))
    eventually(lambda: all(world.phase(name) == "Running" for name in names))
    before = runs(cluster, names)
    world.agents[2].kill()
    cluster.sh("stop", "node-2")
    (cluster.kubelet_folder(2) / "device-plugins/kubelet_internal_checkpoint").unlink()
    cluster.sh("start", "node-2")
    world.agents[2].start()
    world.await_node(2)

    def settled(name):
        phase, run = runs(cluster, [name])[name]
        return phase == "Failed" or (
            phase == "Running"
            and run not in (None, before[name][1])
            and world.gpupod(name)["state"] == "Holding"
        )

    for name in names:  # Kubernetes fails those that it admits before the agent is back
        eventually(lambda name=name: settled(name), name)
    cluster.create_pod(mixed(7, **on_node(2)))
    world.check_served("mixed-7")
