"""Slices, faults and limits on a real kubelet. Only the cards are emulated."""

import json
import shutil

import pytest

from gpuctl.kube import paths
from tests.testbed.specs import container, pod
from tests.testbed.waiting import eventually
from tests.testbed.world import World, on_node

MIG, SHARED = 1, 2
PROFILES = ["1g.10gb"] * 6 + ["2g.20gb", "1g.20gb", "3g.40gb", "1g.10gb+me"]


@pytest.fixture(scope="module")
def running(new_cluster):
    quick = ("--overuse-seconds", 2, "--usage-report-seconds", 0.5, "--driver-timeout-seconds", 4)
    return World(new_cluster(kubelets=2), ["2xa100-mig", "4xt4"], *quick, grace_s=10)


@pytest.fixture
def cluster(running):
    return running.cluster


@pytest.fixture
def world(running, cluster):
    yield running
    for node in (MIG, SHARED):
        running.inject(node)
    running.audit()
    running.clear()


def slice_pod(name, profile, **written):
    return pod(name, annotations={"gpuctl.io/mig": profile}, **written)


def slices(world):
    """What the emulated cards hold, whatever the agent believes."""
    found = []
    for path in sorted((world.state(MIG) / "emulator").glob("slices-*.json")):
        found += json.loads(path.read_text())
    return found


def restart(agent):
    agent.kill()
    agent.start()
    agent.ready()


def test_a_hundred_slice_pods_come_and_go_through_crashes_and_leave_nothing(world, cluster):
    agent = world.agents[MIG]

    def crash_during(call, sign):
        world.inject(MIG, {index: {"hang": [call]} for index in (0, 1)})
        sign()
        agent.kill()
        world.inject(MIG)
        agent.start()
        agent.ready()

    def half_made():
        cluster.create_pod(slice_pod("torn", "3g.40gb"))
        eventually(lambda: [each for each in slices(world) if not each["compute"]])

    def half_destroyed():
        cluster.delete(paths.pods("default", "whole"))
        eventually(lambda: [each for each in slices(world) if not each["compute"]])

    crash_during("create_compute_instance", half_made)
    eventually(lambda: world.phase("torn") == "Failed" and slices(world) == [])
    cluster.create_pod(slice_pod("whole", "7g.80gb"))
    assert cluster.output("whole") == f"{slices(world)[0]['compute'][0]['uuid']}/80640"
    crash_during("destroy_instance", half_destroyed)

    brief = container(exits=True)
    world.create(
        pod(
            f"job-{n}",
            brief,
            annotations={"gpuctl.io/mig": PROFILES[n % 10]},
            restartPolicy="Never",
        )
        for n in range(100)
    )

    def finished():
        world.audit()
        phases = [
            p["status"]["phase"]
            for p in cluster.items(paths.pods("default"))
            if p["metadata"]["name"] != "torn"
        ]
        return set(phases) <= {"Succeeded", "Failed"} and phases

    assert eventually(finished, limit_s=360, every_s=3) == ["Succeeded"] * 100
    assert all(cluster.output(f"job-{n}").startswith("MIG-") for n in range(100))
    eventually(lambda: slices(world) == [] and "ownSlices" not in world.status(MIG))


def test_foreign_and_busy_slices_count_as_occupied(world, cluster):
    foreign = {"id": 2, "place": {"profile": "3g.40gb", "start": 0, "size": 4}, "compute": []}
    path = world.state(MIG) / "emulator/slices-0.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps([foreign]))
    restart(world.agents[MIG])

    def occupied():
        return [card["mig"].get("occupied", []) for card in world.cards(MIG)]

    eventually(lambda: occupied() == [[foreign["place"]], []])
    cluster.create_pod(slice_pod("busy", "7g.80gb"))
    cluster.output("busy")
    world.inject(MIG, {1: {"processes": [{"memoryMiB": 100, "sliceStart": 0}]}})
    cluster.delete(paths.pods("default", "busy"))
    eventually(lambda: occupied()[1])
    cluster.create_pod(slice_pod("beside", "3g.40gb"))
    assert cluster.record("beside")["containers"]["main"][0]["mig"]["start"] == 4
    cluster.create_pod(slice_pod("after", "7g.80gb"))
    cluster.why_waiting("after")
    world.inject(MIG)
    assert cluster.output("after").startswith("MIG-")
    world.clear()
    eventually(lambda: slices(world) == [foreign])
    path.unlink()


def test_when_slices_are_wiped_a_pod_gets_a_working_one_or_is_failed(world, cluster):
    script = 'echo "$NVIDIA_VISIBLE_DEVICES"; until rm /shared/stop 2>&-; do sleep 0.2; done'
    main = container(
        command=["sh", "-c", script], volumeMounts=[{"name": "s", "mountPath": "/shared"}]
    )
    made = cluster.create_pod(
        pod(
            "survivor",
            main,
            annotations={"gpuctl.io/mig": "2g.20gb"},
            volumes=[{"name": "s", "emptyDir": {}}],
        )
    )
    before = cluster.output("survivor")
    world.agents[MIG].kill()
    shutil.rmtree(world.state(MIG))
    world.agents[MIG].start()
    world.await_node(MIG)
    folder = (
        cluster.kubelet_folder(MIG)
        / f"pods/{made['metadata']['uid']}/volumes/kubernetes.io~empty-dir/s"
    )
    (folder / "stop").touch()

    def outcome():
        status = cluster.pod("survivor")["status"]
        return (
            "failed"
            if status["phase"] == "Failed"
            else status["containerStatuses"][0]["restartCount"] and "restarted"
        )

    if eventually(outcome) == "restarted":
        assert [each["compute"][0]["uuid"] for each in slices(world)] == [before]
    else:
        assert "made anew" in cluster.events("survivor", "GpuRefused")[0]


def faults(world):
    return [card.get("fault", "") for card in world.cards(SHARED)]


def test_xids(world, cluster):
    cluster.create_pod(pod("tenant", gpu=4, memory="4Gi"))
    world.check_served("tenant")
    # Xid 94 lasts a second here, and is told only to tenants that the agent has reported.
    eventually(lambda: world.gpupod("tenant").get("state") == "Holding")
    agent = world.agents[SHARED]
    events = {
        0: {"events": [13, 31, 43, "single-bit-ecc"]},
        1: {"events": [94]},
        2: {"events": [79]},
    }
    world.inject(SHARED, events)
    eventually(lambda: agent.metric("gpuctl_card_events_total") == 6)
    eventually(lambda: cluster.events("node-2", "GpuRecovered"))
    assert sorted(
        message.rpartition("unhealthy: ")[2] for message in cluster.events("tenant", "GpuUnhealthy")
    ) == [
        "Xid 79: it fell off the bus.",
        "Xid 94.",
    ]
    world.inject(SHARED)
    restart(agent)
    eventually(
        lambda: (
            agent.metric("gpuctl_card_healthy") == 3
            and faults(world) == ["", "", "Xid 79: it fell off the bus", ""]
        )
    )
    cluster.create_pod(pod("needs-all", gpu=4, memory="4Gi"))
    # The first refusal may be another: the kubelet has no slots for a while after a restart.
    eventually(lambda: "Xid 79" in cluster.why_waiting("needs-all"))
    cluster.gpuctl("cordon", "node-2", "--gpu", 2)
    eventually(lambda: "cordoned" in agent.log)
    cluster.gpuctl("uncordon", "node-2", "--gpu", 2)
    world.check_served("needs-all")


def test_hung_lost_and_driverless_cards_do_not_hide_behind_the_heartbeat(world, cluster):
    def totals():
        allocatable = cluster.get(paths.nodes("node-2"))["status"]["allocatable"]
        return {name: value for name, value in allocatable.items() if name.startswith("gpuctl")}

    def renewal():
        return cluster.get(paths.leases("gpuctl-system", "node.node-2"))["spec"]["renewTime"]

    before = totals()
    world.inject(SHARED, {0: {"hang": ["sample"]}, 3: {"lost": True}})
    eventually(lambda: [bool(fault) for fault in faults(world)] == [True, False, False, True])
    assert "not answered" in faults(world)[0]
    last = renewal()
    eventually(lambda: renewal() != last)
    world.inject(SHARED, driverDown=True)
    eventually(lambda: all(faults(world)) and not world.agents[SHARED].is_ready())
    assert totals() == before
    world.inject(SHARED)
    eventually(lambda: not any(faults(world)))


def test_use_is_measured_and_overuse_is_named_then_evicted(world, cluster):
    cluster.add_namespace("lenient", {"gpuctl.io/overuse": "warn"})
    uses = {("default", "modest"): 900, ("default", "greedy"): 10240, ("lenient", "warned"): 2000}
    processes = []
    for (namespace, name), used_mib in uses.items():
        cluster.create_pod(pod(name, memory="1Gi", namespace=namespace))
        processes.append(
            {
                "pid": world.process_in(SHARED, name, namespace),
                "memoryMiB": used_mib,
                "utilization": 20,
            }
        )
    uuid = cluster.record("modest")["containers"]["main"][0]["uuid"]
    world.inject(
        SHARED,
        {
            next(c["index"] for c in world.cards(SHARED) if c["uuid"] == uuid): {
                "processes": processes
            }
        },
    )

    eventually(lambda: cluster.find(paths.pods("default", "greedy")) is None)
    assert (
        "uses 10240 MiB" in (said := cluster.events("greedy", "GpuMemoryOveruse")[0])
        and "advisory" in said
    )
    assert cluster.events("warned", "GpuMemoryOveruse") and cluster.find(
        paths.pods("lenient", "warned")
    )
    assert (
        world.agents[SHARED].metric("gpuctl_container_used_memory_bytes", pod="warned")
        == 2000 * 2**20
    )
    held = eventually(
        lambda: (
            (d := world.gpupod("modest")["containers"][0]["devices"][0]).get("usedMemoryMiB") and d
        )
    )
    assert (held["usedMemoryMiB"], held["utilization"], held["enforcement"]) == (
        900,
        20,
        "watchdog",
    )
    assert ",1024,900," in cluster.gpuctl("status", "--by", "pod", "-o", "csv").stdout
    cluster.delete(paths.pods("lenient"))


def test_a_strangers_memory_is_not_offered(world, cluster):
    world.inject(
        SHARED, {index: {"processes": [{"pid": 1, "memoryMiB": 8192}]} for index in (0, 1, 3)}
    )
    eventually(
        lambda: [c.get("foreignMemoryMiB", 0) for c in world.cards(SHARED)] == [8192, 8192, 0, 8192]
    )
    cluster.create_pod(pod("large", memory="12Gi"))
    assert (
        cluster.record("large")["containers"]["main"][0]["uuid"] == world.cards(SHARED)[2]["uuid"]
    )


def test_a_hard_limit_waits_for_a_driver_that_has_one_and_is_read_back(world, cluster):
    show = ["sh", "-c", 'echo "$NVIDIA_GPU_MEMORY_LIMIT"; exec sleep 9999']
    cluster.create_pod(
        pod(
            "strict",
            container(memory="2Gi", command=show),
            annotations={"gpuctl.io/hard-limit": "true"},
            **on_node(SHARED),
        )
    )
    eventually(lambda: "limit" in cluster.why_waiting("strict"))
    world.inject(SHARED, memoryLimits=True)
    assert cluster.output("strict") == "2048"

    def enforcement():
        return world.gpupod("strict")["containers"][0]["devices"][0]["enforcement"]

    eventually(lambda: world.gpupod("strict").get("containers") and enforcement() == "cgroup")
    world.inject(
        SHARED, {index: {"fail": ["memory_limit_mib"]} for index in range(4)}, memoryLimits=True
    )
    eventually(lambda: enforcement() == "watchdog" and cluster.events("strict", "GpuLimitNotSet"))


def test_a_pod_that_starts_unserved_is_failed_and_a_silent_node_keeps_its_books(world, cluster):
    cluster.create_pod(pod("old", memory="1Gi"))
    eventually(
        lambda: (
            world.phase("old") == "Running"
            and world.gpupod("old")["containers"][0].get("containerID")
        )
    )
    agent = world.agents[SHARED]
    agent.kill()
    eventually(lambda: not world.is_ready(SHARED))
    assert world.serve.metric("gpuctl_card_pods") == 1

    # A kubelet that has never heard of the resource starts such a pod without asking anyone.
    cluster.sh("exec", "--node", SHARED, "sh", "-c", "kill -STOP $(cat /run/kubelet.pid)")
    checkpoint = cluster.kubelet_folder(SHARED) / "device-plugins/kubelet_internal_checkpoint"
    checkpoint.unlink()
    cluster.patch(
        paths.nodes("node-2") + "/status",
        {"status": {field: {"gpuctl.io/gpu": None} for field in ("capacity", "allocatable")}},
    )
    cluster.create_pod(pod("unserved", nodeName="node-2"))
    cluster.sh("exec", "--node", SHARED, "sh", "-c", "kill -9 $(cat /run/kubelet.pid)")
    assert cluster.output("unserved") == "/"
    agent.start()
    eventually(lambda: world.phase("unserved") == "Failed")
    assert cluster.events("unserved", "GpuUnserved")
    world.await_node(SHARED)
    assert world.phase("old") == "Running"

    checkpoint.write_text('{"Version": 9}')
    eventually(lambda: "no longer advertising" in agent.log)
    # Told that the slots are unhealthy, the kubelet writes its checkpoint anew, in a known form.
    eventually(lambda: "PodDeviceEntries" in checkpoint.read_text())
    world.await_node(SHARED)
