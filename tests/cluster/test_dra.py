"""The hand-off through DRA on real kubelets, beside a node that keeps the device plugin.

`serve` has the rights and the webhook of the manifests. Pods with the label `unadmitted` pass the
webhook by, as in an installation that has none.
"""

import json
import secrets
import signal

import pytest

from gpuctl.kube import paths
from tests.gpu import doubles
from tests.testbed import admission, auditor, limit_library
from tests.testbed.cluster import ApiFailure
from tests.testbed.nic_driver import NicDriver
from tests.testbed.proxy import FaultyApi
from tests.testbed.specs import SHOW_DEVICES, container, pod, with_claim
from tests.testbed.waiting import eventually
from tests.testbed.world import World, mixed, on_node, runs

DRA, PLUGIN = 1, 2
USE_DRA, UNADMITTED = ("--hand-off", "dra"), {"labels": {"unadmitted": "true"}}
MIG_CARD = 4
SLICE = {"gpuctl.io/mig": "1g.10gb"}


@pytest.fixture(scope="module")
def running(new_cluster):
    cluster = new_cluster(kubelets=2)
    admission.apply_without_pods(cluster, *USE_DRA)
    passed_by = {"matchExpressions": [{"key": "unadmitted", "operator": "DoesNotExist"}]}
    patch = {"webhooks": [{"name": "admit.gpuctl.io", "objectSelector": passed_by}]}
    cluster.kubectl("patch", "mutatingwebhookconfiguration", "gpuctl", "-p", json.dumps(patch))
    cluster.kubectl("label", "node", f"node-{PLUGIN}", "gpuctl.io/hand-off=device-plugin")
    machine = cluster.state / "machine.yaml"
    machine.write_text("cards: [{model: T4, count: 4}, {model: A100 80GB, mig: true}]")
    serve = cluster.schedule_with(admission.replica(cluster, "a", *USE_DRA), *USE_DRA)
    quick = ("--overuse-seconds", 2, "--usage-report-seconds", 0.5)
    world = World(cluster, [machine, "4xt4"], *USE_DRA, *quick, grace_s=120, serve=serve)
    eventually(lambda: cluster.post(f"{paths.pods('default')}?dryRun=All", pod("rehearsal")))
    return world


@pytest.fixture
def cluster(running):
    return running.cluster


@pytest.fixture
def world(running, cluster):
    yield running
    running.inject(DRA)
    if not running.agents[DRA].running:
        running.agents[DRA].start().ready()
    running.audit()
    running.clear()
    eventually(lambda: not cluster.items(paths.resource_claims()), "every claim to go")
    eventually(lambda: not specs_on(cluster), "every pod's CDI spec to go")


def here(name, *containers, **written):
    return pod(name, *containers, **written, **on_node(DRA))


def claim_of(cluster, name):
    entries = cluster.pod(name)["spec"]["resourceClaims"]
    (own,) = (each["resourceClaimName"] for each in entries if each["name"] == "gpuctl")
    return eventually(lambda: cluster.find(paths.resource_claims("default", own)))


def specs_on(cluster):
    return list((cluster.root_of(DRA) / "run/cdi").glob("gpuctl.io-claim-*"))


def prepares(world):
    return world.agents[DRA].metric("gpuctl_handoffs_total", result="served")


def start_all(world, names):
    eventually(lambda: all(world.phase(name) == "Running" for name in names))
    eventually(lambda: all(world.gpupod(name).get("state") == "Holding" for name in names))
    return runs(world.cluster, names)


def refusal(cluster, spec):
    with pytest.raises(ApiFailure) as failure:
        cluster.create_pod(spec)
    return str(failure.value)


def test_forty_pods_at_once_get_their_records_beside_the_other_kind_of_node(world, cluster):
    before = prepares(world)
    world.create(mixed(n, **on_node(DRA if n < 40 else PLUGIN)) for n in range(45))
    for number in range(45):
        world.check_served(f"mixed-{number}")
    eventually(lambda: all(world.gpupod(f"mixed-{n}").get("state") == "Holding" for n in range(45)))
    assert prepares(world) == before + 40
    assert [world.status(node)["handOff"] for node in (DRA, PLUGIN)] == ["dra", "device-plugin"]
    results = claim_of(cluster, "mixed-1")["status"]["allocation"]["devices"]["results"]
    record = cluster.record("mixed-1")["containers"]
    assert {each["request"]: each["device"] for each in results} == {
        name: devices[0]["uuid"].lower() for name, devices in record.items()
    }
    assert claim_of(cluster, "mixed-41")["status"]["allocation"]["devices"] == {}
    assert cluster.gpuctl("audit").stderr == ""
    assert json.loads(cluster.gpuctl("status", "-o", "json").stdout)["warnings"] == []


def test_a_container_has_only_its_own_devices_whatever_its_env_says(world, cluster):
    report = (
        "mknod /tmp/other c 195 7; echo $NVIDIA_VISIBLE_DEVICES $(find /dev -type c -name 'nvidia*'"
        " | sort) $(cat /tmp/other 2>&1); exec sleep 9999"
    )
    wish = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    main = container(gpu=2, command=["sh", "-c", report], env=wish)
    bystander = container("bystander", gpu=None, command=["sh", "-c", f"{SHOW_DEVICES}; sleep 999"])
    cluster.create_pod(with_claim(here("pair", main, bystander, **UNADMITTED)))
    uuids = [each["uuid"] for each in cluster.record("pair")["containers"]["main"]]
    nodes = [f"/dev/nvidia{c['index']}" for c in world.cards(DRA) if c["uuid"] in uuids]
    said = cluster.output("pair")
    assert said.startswith(
        " ".join([",".join(uuids), "/dev/nvidia-uvm", *nodes, "/dev/nvidiactl", "cat:"])
    )
    assert said.endswith("Operation not permitted")
    assert cluster.output("pair", "bystander") == "void/"


def test_pods_that_the_kubelet_rejects_or_loses_mislead_nobody(world, cluster):
    pods = [mixed(number, **on_node(DRA)) for number in range(20)]
    for number in range(6):
        greedy = pod(f"greedy-{number}", memory="1Gi", cpu="999", nodeName="node-1", **UNADMITTED)
        pods.insert(3 * number, with_claim(greedy))
    world.create(pods)
    for attempt in range(3):  # one name, deleted and made again while it is being admitted
        cluster.delete(paths.pods("default", "again"))
        second = container("second", memory=f"{200 + attempt}Mi")
        cluster.create_pod(here("again", container(memory="100Mi"), second))
        cluster.record("again")
    for name in [f"mixed-{number}" for number in range(20)] + ["again"]:
        world.check_served(name)
    eventually(lambda: all(world.phase(f"greedy-{number}") == "Failed" for number in range(6)))


def test_with_the_agent_killed_a_pod_waits_and_a_deletion_too(world, cluster):
    cluster.create_pod(here("leaving", memory="1Gi"))
    world.check_served("leaving")
    world.agents[DRA].kill()
    cluster.create_pod(mixed(4, **on_node(DRA)))
    cluster.delete(paths.pods("default", "leaving"), grace_s=1)
    eventually(lambda: cluster.events("mixed-4", "FailedPrepareDynamicResources"))
    assert world.phase("mixed-4") == "Pending"
    assert cluster.pod("leaving")["metadata"]["deletionTimestamp"]
    world.agents[DRA].start()
    world.check_served("mixed-4")
    assert "gpuctl.io/retry" in cluster.pod("mixed-4")["metadata"]["annotations"]
    eventually(lambda: cluster.find(paths.pods("default", "leaving")) is None)


def test_a_slow_prepare_holds_up_no_other_pod_and_a_new_agent_finishes_it(world, cluster):
    world.inject(DRA, {MIG_CARD: {"hang": ["create_compute_instance"]}})
    cluster.create_pod(here("slice", annotations=SLICE))
    eventually(lambda: "slice made" in world.agents[DRA].log)
    cluster.create_pod(here("share", memory="1Gi"))
    world.check_served("share")
    assert world.phase("slice") == "Pending"
    world.agents[DRA].kill()
    world.inject(DRA)
    world.agents[DRA].start()
    said = cluster.output("slice")
    start_all(world, ["slice"])
    assert said == f"{world.gpupod('slice')['containers'][0]['devices'][0]['migUUID']}/9728"
    cluster.delete(paths.pods("default", "slice"))
    eventually(lambda: "ownSlices" not in world.status(DRA))


def test_the_hand_off_does_not_wait_for_the_agents_watch(world, cluster):
    names = [f"mixed-{number}" for number in range(5)]
    with FaultyApi(cluster) as api, world.agent_with(DRA, "--kubeconfig", api.kubeconfig):
        world.await_node(DRA)
        api.deaf = True
        world.create(mixed(number, **on_node(DRA)) for number in range(5))
        for name in names:
            world.check_served(name)
        assert cluster.items(paths.gpupods()) == []  # it has not heard of them yet
        api.deaf = False
        start_all(world, names)


@pytest.mark.parametrize("agent", ["up", "down"])
def test_running_pods_survive_a_restart_of_the_kubelet(world, cluster, agent):
    world.create(mixed(number, **on_node(DRA)) for number in range(3))
    before, log = start_all(world, [f"mixed-{n}" for n in range(3)]), cluster.state / "logs"
    starts, asked = (log / "node-1.log").read_text().count("Started kubelet"), prepares(world)
    if agent == "down":
        world.agents[DRA].kill()
    cluster.restart_kubelet(DRA)
    eventually(lambda: (log / "node-1.log").read_text().count("Started kubelet") > starts)
    cluster.create_pod(here("plain", container(gpu=None)))
    eventually(lambda: world.phase("plain") == "Running")
    if agent == "down":
        asked = 0
        world.agents[DRA].start()
    cluster.create_pod(mixed(7, **on_node(DRA)))
    world.check_served("mixed-7")
    assert runs(cluster, before) == before
    assert prepares(world) == asked + 1


def restartable(cluster, name, **written):
    """Its container ends once for each call of the function that is returned."""
    # An earlier test's container outlives its pod by seconds, and must not take the signal.
    signal_file = cluster.state / f"{secrets.token_hex(8)}.stop"
    script = f"{SHOW_DEVICES}; until rm /state/{signal_file.name} 2>&-; do sleep 0.2; done"
    mounts = [{"name": "state", "mountPath": "/state"}]
    main = container(memory="1Gi", command=["sh", "-c", script], volumeMounts=mounts)
    volumes = [{"name": "state", "hostPath": {"path": str(cluster.state)}}]
    cluster.create_pod(here(name, main, volumes=volumes, **written))
    return signal_file.touch


def run_number(cluster, name):
    status = cluster.pod(name)["status"]["containerStatuses"][-1]
    return status["restartCount"] if "running" in status["state"] else None


def test_a_container_restarts_without_the_agent_and_the_api_server(world, cluster):
    stop = restartable(cluster, "again")
    start_all(world, ["again"])
    world.agents[DRA].kill()
    cluster.sh("stop", "apiserver")
    stop()
    logs = cluster.state / "node-1/log/pods"
    said = eventually(lambda: "".join(p.read_text() for p in logs.glob("*_again_*/main/1.log")))
    cluster.sh("start", "apiserver")
    assert said.split()[-1] == f"{cluster.record('again')['containers']['main'][0]['uuid']}/1024"
    world.agents[DRA].start()
    world.serve.ready()
    world.await_node(DRA)


def test_a_lost_spec_is_written_again_and_the_container_starts(world, cluster):
    stop = restartable(cluster, "lost")
    start_all(world, ["lost"])
    world.agents[DRA].kill()
    for spec in specs_on(cluster):
        spec.unlink()
    stop()
    eventually(lambda: "unresolvable CDI" in " ".join(cluster.events("lost", "Failed")))
    world.agents[DRA].start()
    eventually(lambda: run_number(cluster, "lost"))
    world.check_served("lost")


def test_after_a_reboot_with_a_late_agent_every_pod_has_its_cards_again(world, cluster):
    shares = [f"mixed-{number}" for number in range(5)]
    world.create([*(mixed(n, **on_node(DRA)) for n in range(5)), here("cut", annotations=SLICE)])
    before, old_slice = start_all(world, [*shares, "cut"]), cluster.output("cut")
    world.agents[DRA].kill()
    cluster.sh("stop", "node-1")
    for path in [*world.state(DRA).glob("**/slices*.json")]:
        path.unlink()
    cluster.sh("start", "node-1")
    eventually(lambda: cluster.events("cut", "FailedPrepareDynamicResources"))
    assert cluster.get(paths.nodes("node-1"))["status"]["allocatable"]["gpuctl.io/gpu"] == "160"
    world.agents[DRA].start()
    eventually(lambda: all(now != before[n] for n, now in runs(cluster, before).items()))
    eventually(lambda: all(run_number(cluster, name) for name in before))
    start_all(world, before)
    for name in shares:
        world.check_served(name)

    def has_the_new_slice():
        uuid = world.gpupod("cut")["containers"][0]["devices"][0]["migUUID"]
        return old_slice != cluster.output("cut") == f"{uuid}/9728"

    eventually(has_the_new_slice)


@pytest.mark.parametrize(
    "low, urgent", [("9Gi", {"memory": "8Gi"}), ("14Gi", {"gpu": 1})], ids=["fragments", "totals"]
)
def test_an_urgent_pod_preempts(world, cluster, low, urgent):
    cluster.kubectl("create", "priorityclass", "urgent", "--value=100", check=False)
    world.create(here(f"low-{n}", memory=low, compute=90 if "gpu" in urgent else 0) for n in "abcd")
    if "gpu" in urgent:  # the MIG card's compute is in the totals too
        cluster.create_pod(here("large", compute=100, annotations={"gpuctl.io/mig": "7g.80gb"}))
    names = [each["metadata"]["name"] for each in cluster.items(paths.pods("default"))]
    start_all(world, names)
    cluster.create_pod(here("urgent", priorityClassName="urgent", **urgent))
    world.check_served("urgent")
    assert len(cluster.items(paths.pods("default"))) == len(names)


def test_a_pod_with_a_node_name_starts_only_with_a_claim(world, cluster):
    assert "nodeSelector" in refusal(cluster, pod("pinned", memory="2Gi", nodeName="node-1"))
    cluster.create_pod(with_claim(pod("pinned", memory="2Gi", nodeName="node-1", **UNADMITTED)))
    cluster.create_pod(pod("bare", memory="2Gi", nodeName="node-1", **UNADMITTED))
    world.check_served("pinned")
    eventually(lambda: world.phase("bare") == "Failed")
    assert "the pod has no claim" in " ".join(cluster.events("bare"))


def test_a_pod_with_no_claim_is_kept_to_the_device_plugins_node(world, cluster):
    cluster.create_pod(here("early", memory="1Gi", **UNADMITTED))
    declining = {"gpuctl.io/hand-off": "device-plugin"}
    world.create(pod(f"p{n}", memory="1Gi", annotations=declining) for n in range(3))
    assert "the pod has no claim" in cluster.why_waiting("early")
    assert "the pod has no claim" in cluster.gpuctl("explain", "early", check=False).stdout
    for name in ("p0", "p1", "p2"):
        world.check_served(name)
        assert cluster.record(name)["node"] == "node-2"


def test_no_pod_gets_anothers_claim(world, cluster):
    made = cluster.create_pod(here("owner", memory="1Gi"))
    world.check_served("owner")
    (entry,) = made["spec"]["resourceClaims"]
    for name, gpu in (("gpuctl", None), ("borrowed", None), ("borrowed", 1)):
        main = container(gpu=gpu)
        main["resources"]["claims"] = [{"name": name}]
        borrower = pod("borrower", main, resourceClaims=[entry | {"name": name}], schedulerName="")
        assert "holds another pod's GPUs" in refusal(cluster, borrower)
    copy = cluster.create_pod(pod("copy") | {"spec": made["spec"]})
    assert copy["spec"]["resourceClaims"] != [entry]
    world.check_served("copy")
    assert len(claim_of(cluster, "owner")["status"]["reservedFor"]) == 1


def test_a_record_that_overbooks_never_starts(world, cluster):
    cluster.create_pod(here("honest", memory="12Gi"))
    world.check_served("honest")
    device = cluster.record("honest")["containers"]["main"][0]
    spec = with_claim(pod("double", memory="12Gi", schedulerName="nobody", **UNADMITTED))
    uid = cluster.create_pod(spec)["metadata"]["uid"]
    status = claim_of(cluster, "honest")["status"]
    status["reservedFor"] = [{"resource": "pods", "name": "double", "uid": uid}]
    name = claim_of(cluster, "double")["metadata"]["name"]
    second_chooser = "system:serviceaccount:gpuctl-system:gpuctl-scheduler"
    path = f"{paths.resource_claims('default', name)}/status"
    cluster.call("PATCH", path, {"status": status}, "application/merge-patch+json", second_chooser)
    record = {"version": 1, "podUID": uid, "node": "node-1", "containers": {"main": [device]}}
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": "double", "annotations": {auditor.RECORD: json.dumps(record)}},
        "target": {"kind": "Node", "name": "node-1"},
    }
    path = f"{paths.pods('default', 'double')}/binding"
    cluster.call("POST", path, binding, user=second_chooser)
    eventually(lambda: world.phase("double") == "Failed")
    assert "are booked of" in cluster.events("double", "GpuRefused")[0]
    assert "containerID" not in cluster.pod("double")["status"]["containerStatuses"][0]


def test_after_a_refused_binding_the_claim_is_written_for_the_next_node(world, cluster):
    policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
    rule = {"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"]}
    spec = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["pods/binding"]}]},
        "validations": [{"expression": "object.target.name != 'node-2'", "message": "not there"}],
    }
    cluster.post(f"{policies}ies", {"metadata": {"name": "no"}, "spec": spec})
    binding = {"policyName": "no", "validationActions": ["Deny"]}
    cluster.post(f"{policies}ybindings", {"metadata": {"name": "no"}, "spec": binding})
    cluster.kubectl("cordon", "node-1")
    cluster.create_pod(pod("idle", container(gpu=None), schedulerName="nobody"))
    trial = {"metadata": {"name": "idle"}, "target": {"name": "node-2"}}
    path = f"{paths.pods('default', 'idle')}/binding?dryRun=All"
    eventually(
        lambda: cluster.kubectl(
            "create", "--raw", path, "-f", "-", text=json.dumps(trial), check=False
        ).stderr.count("not there")
    )
    cluster.create_pod(pod("moved", memory="1Gi"))
    eventually(lambda: "not there" in cluster.why_waiting("moved"))
    assert "node-2" in json.dumps(claim_of(cluster, "moved")["status"])
    cluster.kubectl("cordon", "node-2")
    cluster.kubectl("uncordon", "node-1")
    world.check_served("moved")
    assert "node-2" not in json.dumps(claim_of(cluster, "moved")["status"])
    cluster.delete(f"{policies}ybindings/no")
    cluster.kubectl("uncordon", "node-2")


def test_a_quota_on_claims_is_named_and_the_pod_starts_once_it_is_lifted(world, cluster):
    hard = "--hard=gpuctl.io.deviceclass.resource.k8s.io/devices=0"
    cluster.kubectl("create", "quota", "none", hard)
    eventually(lambda: cluster.get("/api/v1/namespaces/default/resourcequotas/none")["status"])
    cluster.create_pod(here("capped", memory="1Gi"))
    assert "quota" in eventually(lambda: cluster.events("capped", "ClaimRefused"))[0]
    cluster.kubectl("delete", "quota", "none")
    world.check_served("capped")


@pytest.mark.parametrize("node", [DRA, PLUGIN])
def test_a_pod_also_gets_another_drivers_device(world, cluster, node):
    main = container(memory="1Gi", command=["sh", "-c", f"echo $NIC $({SHOW_DEVICES}); sleep 999"])
    main["resources"]["claims"] = [{"name": "nic"}]
    claims = [{"name": "nic", "resourceClaimTemplateName": "nic"}]
    with NicDriver(cluster, node):
        made = cluster.create_pod(pod("both", main, resourceClaims=claims))
        assert made["spec"]["schedulerName"] == "gpuctl-claims"
        record = cluster.record("both")
        assert record["node"] == f"node-{node}"
        assert cluster.output("both") == f"one {record['containers']['main'][0]['uuid']}/1024"
        cluster.kubectl("delete", "pod", "both", "--grace-period=1")


def test_use_is_measured_and_overuse_is_evicted(world, cluster):
    world.create(here(name, memory="1Gi") for name in ("modest", "greedy"))
    start_all(world, ["modest", "greedy"])
    used = {"modest": 900, "greedy": 5000}
    processes = [{"pid": world.process_in(DRA, n), "memoryMiB": mib} for n, mib in used.items()]
    uuid = cluster.record("modest")["containers"]["main"][0]["uuid"]
    (index,) = (card["index"] for card in world.cards(DRA) if card["uuid"] == uuid)
    world.inject(DRA, {index: {"processes": processes}})
    eventually(lambda: cluster.find(paths.pods("default", "greedy")) is None)
    assert "uses 5000 MiB" in cluster.events("greedy", "GpuMemoryOveruse")[0]
    assert ",1024,900," in cluster.gpuctl("status", "--by", "pod", "-o", "csv").stdout


def test_the_library_refuses_what_passes_a_share(world, cluster):
    limit_library.import_images(cluster)
    with world.agent_with(DRA, "--limit-library", doubles.limit_library()):
        world.await_node(DRA)
        held = limit_library.allocating("held", 5000, 3000, 2000)
        held["spec"] |= on_node(DRA)
        cluster.create_pod(held)
        eventually(lambda: "1 of 4096 MiB, 5000 refused, 3000 granted" in cluster.output("held"))
        start_all(world, ["held"])
        eventually(lambda: "'library'" in str(world.gpupod("held")))


def test_a_group_starts_whole_across_both_kinds_of_node(world, cluster):
    member = {"labels": {"gpuctl.io/group": "job"}, "annotations": {"gpuctl.io/group-min": "2"}}
    cluster.create_pod(pod("first", gpu=4, **member))
    assert "group" in cluster.why_waiting("first")
    cluster.create_pod(pod("second", gpu=4, **member))
    for name in ("first", "second"):
        world.check_served(name)
    assert {cluster.record(name)["node"] for name in ("first", "second")} == {"node-1", "node-2"}


def test_an_agent_that_is_replaced_cleanly_fails_no_pod(world, cluster):
    cluster.create_pod(mixed(0, **on_node(DRA)))
    cluster.record("mixed-0")
    world.agents[DRA].signal(signal.SIGTERM)
    world.create(mixed(number, **on_node(DRA)) for number in (1, 2))
    assert world.agents[DRA].wait() == 0
    world.agents[DRA].start()
    for number in range(3):
        world.check_served(f"mixed-{number}")


def test_a_node_switches_in_both_directions_and_fails_no_pod(world, cluster):
    cluster.create_pod(here("tenant", memory="1Gi"))
    world.check_served("tenant")
    refused = cluster.gpuctl("node", "switch", "node-1", "--to", "device-plugin", check=False)
    assert (refused.returncode, "gpuctl drain node-1" in refused.stdout + refused.stderr) == (
        1,
        True,
    )
    cluster.delete(paths.pods("default", "tenant"))
    cluster.gpuctl("node", "switch", "node-1", "--to", "device-plugin")
    cluster.create_pod(here("by-plugin", memory="1Gi"))
    world.check_served("by-plugin")
    assert claim_of(cluster, "by-plugin")["status"]["allocation"]["devices"] == {}
    world.clear()

    cluster.gpuctl("node", "switch", "node-1", "--to", "dra", "--timeout", 0, check=False)
    eventually(lambda: "five minutes" in world.cards(DRA)[0].get("fault", ""))
    cluster.create_pod(here("by-dra", memory="1Gi"))
    assert cluster.why_waiting("by-dra")
    cluster.forget_device_plugins(DRA)
    cluster.gpuctl("node", "switch", "node-1", "--to", "dra")
    world.check_served("by-dra")
    assert claim_of(cluster, "by-dra")["status"]["allocation"]["devices"]["results"]
