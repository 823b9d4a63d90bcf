"""The generated manifests, running as pods under their own service accounts.

The tests share one installation, and the last four take it apart.
"""

import base64
import json
import re
import socket
import ssl
import subprocess

import pytest
import urllib3
import yaml

from gpuctl.kube import paths
from gpuctl.objects.installation import TRANSLATED_FROM, TRANSLATED_LABEL
from tests.running import run
from tests.testbed import auditor, jobs, limit_library, races, specs
from tests.testbed.cluster import ApiFailure
from tests.testbed.installed import (
    NAMESPACE,
    ROOT,
    executable,
    install,
    leftovers,
    manifests,
    plain,
    ready_pods,
    rolled_out,
    served,
)
from tests.testbed.waiting import eventually
from tests.testbed.world import on_node

GPUS = "/apis/usage.gpuctl.io/v1alpha1/gpus"
SERVE_USER = f"system:serviceaccount:{NAMESPACE}:gpuctl-scheduler"


@pytest.fixture(scope="module")
def installed(new_cluster, tmp_path_factory):
    settings = tmp_path_factory.mktemp("install") / "settings.yaml"
    cluster = new_cluster(kubelets=2)
    quick = {"tlsLifetimeSeconds": 45, "overuseSeconds": 2}
    settings.write_text(json.dumps(quick | {"limitLibraryImage": limit_library.HAMI_IMAGE}))
    limit_library.import_images(cluster)
    install(cluster, "--emulate", "4xt4", "--config", settings)
    return cluster


@pytest.fixture
def cluster(installed):
    yield installed
    installed.delete(paths.pods("default"))


def refusal(cluster, spec):
    with pytest.raises(ApiFailure) as failure:
        cluster.create_pod(spec)
    return str(failure.value)


def test_the_executable_needs_no_python(installed):
    done = subprocess.run(
        [executable(), "simulate", ROOT / "examples/pods.json", "-o", "html"],
        env={},
        capture_output=True,
    )
    assert b"<h1>" in done.stdout, done.stderr


def test_the_executable_evaluates_a_selector(installed):
    command = ["simulate", str(ROOT / "tests/field/dra-a.yaml"), "-o", "json"]
    done = subprocess.run([executable(), *command], env={}, capture_output=True, text=True)
    assert done.stdout == run(*command).stdout != "", done.stderr


def test_the_executable_reads_a_kubeconfig(cluster):
    env = {"KUBECONFIG": str(cluster.kubeconfig)}
    done = subprocess.run([executable(), "status"], env=env, capture_output=True)
    assert b"node-1: 4 x Tesla T4" in done.stdout, done.stderr


def test_the_manuals_check_reaches_the_webhook_and_makes_no_pod(cluster):
    manual = (ROOT / "docs/installing.rst").read_text()
    (command,) = re.findall(r"(?s)kubectl run check .*?\n\n", manual)
    assert cluster.shell(command).stdout == "gpuctl-direct"
    assert cluster.find(paths.pods("default", "check")) is None


def test_memory_alone_is_enough_and_bad_requests_get_the_fix(cluster):
    """https://github.com/Project-HAMi/HAMi/pull/2784, and issue 960 there."""
    cluster.create_pod(plain("share", {"gpuctl.io/memory": "4Gi"}))
    assert served(cluster, "share") == [(4096, 0)]
    assert "as in 8Gi" in refusal(cluster, plain("bytes", {"gpuctl.io/memory": "8"}))
    assert "write 1 to 100" in refusal(cluster, plain("much", {"gpuctl.io/compute": "150"}))
    pinned = plain("pinned", {"gpuctl.io/gpu": "1"})
    pinned["spec"]["nodeName"] = "node-1"
    assert "nodeSelector" in refusal(cluster, pinned)


def test_other_systems_pods_run_unchanged_where_the_namespace_opts_in(cluster):
    cluster.add_namespace("legacy", {"gpuctl.io/translate": "true"})
    hami = {"nvidia.com/gpu": "2", "nvidia.com/gpumem": "3000", "nvidia.com/gpucores": "30"}
    spec = plain("hami", hami, "legacy", {"nvidia.com/use-gputype": "t4"})
    spec["spec"]["schedulerName"] = "hami-scheduler"
    cluster.create_pod(spec)
    cluster.create_pod(plain("whole", {"nvidia.com/gpu": "1"}, "legacy"))
    assert served(cluster, "hami", "legacy") == [(3000, 30)] * 2
    assert served(cluster, "whole", "legacy") == [(14972, 100)]
    untouched = cluster.create_pod(plain("elsewhere", {"nvidia.com/gpu": "1"}))
    assert untouched["spec"]["schedulerName"] == "default-scheduler"
    for field, key in (("labels", TRANSLATED_LABEL), ("annotations", TRANSLATED_FROM)):
        with pytest.raises(ApiFailure, match="only gpuctl may change"):
            cluster.patch(paths.pods("legacy", "whole"), {"metadata": {field: {key: "other"}}})
    cluster.delete(paths.pods("legacy"))


def test_a_quota_caps_gpu_memory_and_counts_whole_cards(cluster):
    cluster.add_namespace("capped")
    hard = {"requests.gpuctl.io/memory": "6Gi", "requests.gpuctl.io/compute": "99"}
    quotas = paths.path("/api/v1", "resourcequotas", "capped")
    cluster.post(quotas, {"metadata": {"name": "gpu"}, "spec": {"hard": hard}})
    eventually(lambda: cluster.get(f"{quotas}/gpu")["status"].get("used"))
    cluster.create_pod(plain("first", {"gpuctl.io/memory": "4Gi"}, "capped"))
    assert "exceeded quota" in refusal(
        cluster, plain("more", {"gpuctl.io/memory": "4Gi"}, "capped")
    )
    assert "exceeded quota" in refusal(cluster, plain("whole", {"gpuctl.io/gpu": "1"}, "capped"))
    cluster.delete(paths.pods("capped"))


def test_no_pod_chooses_its_own_devices(cluster):
    """https://github.com/NVIDIA/k8s-device-plugin/issues/61

    https://github.com/Project-HAMi/HAMi/issues/3041
    """
    everything = {"NVIDIA_VISIBLE_DEVICES": "all", "GPUCTL_MEMORY_MIB": "99999"}
    maps = paths.path("/api/v1", "configmaps", "default")
    cluster.post(maps, {"metadata": {"name": "all"}, "data": everything})
    env = [{"name": name, "value": value} for name, value in everything.items()]
    env_from = [{"configMapRef": {"name": "all"}}]
    cluster.create_pod(plain("sly", {"gpuctl.io/memory": "1Gi"}, env=env, envFrom=env_from))
    cluster.create_pod(plain("none", envFrom=env_from))
    pair = plain("pair", {"gpuctl.io/memory": "1Gi"})
    pair["spec"]["containers"].append(specs.container("side", gpu=None, envFrom=env_from))
    cluster.create_pod(pair)
    assert cluster.output("pair", "side").startswith("void/")
    assert served(cluster, "sly") == [(1024, 0)]
    assert cluster.output("none").startswith("void/")
    assert "asks for no GPU" in refusal(cluster, plain("peek", env=env))

    copy = cluster.pod("sly")
    copy["metadata"] = {
        "name": "copy",
        "namespace": "default",
        "annotations": copy["metadata"]["annotations"],
    }
    del copy["spec"]["nodeName"], copy["status"]
    cluster.create_pod(copy)
    assert served(cluster, "copy") == [(1024, 0)]

    for path in ("", "/status"):
        for key, value in (
            (auditor.RECORD, "{}"),
            (auditor.RECORD, None),
            ("devices.gpuctl.io/main", "all"),
        ):
            with pytest.raises(ApiFailure, match="only gpuctl may change"):
                cluster.patch(
                    paths.pods("default", "sly") + path, {"metadata": {"annotations": {key: value}}}
                )
    cluster.patch(paths.pods("default", "sly"), {"metadata": {"annotations": {"mine": "yes"}}})


def test_the_library_refuses_what_passes_a_share_unless_the_pod_declines_it(cluster):
    def level(name):
        status = cluster.get(paths.gpupods("default", name))["status"]
        return status["containers"][0]["devices"][0]["enforcement"]

    def report(name):
        return eventually(lambda: re.search(r"(?m)^\S+ of .*", cluster.output(name)))[0]

    declining = {"gpuctl.io/library-limit": "false"}
    cluster.kubectl("label", "namespace", "default", "gpuctl.io/may-decline-library=true")
    cluster.create_pod(plain("static", {"gpuctl.io/memory": "4Gi"}))
    cluster.create_pod(limit_library.allocating("free", 5000, annotations=declining))
    cluster.create_pod(limit_library.allocating("held", 5000, 3000, 2000))
    assert served(cluster, "static") == [(4096, 0)]
    assert report("free") == "0.273577 of 14972 MiB, 5000 granted"
    assert report("held") == "1 of 4096 MiB, 5000 refused, 3000 granted, 2000 refused"
    eventually(lambda: [*map(level, ("held", "free", "static"))] == ["library", *["watchdog"] * 2])


def test_overuse_counts_against_a_job_and_a_drain_or_a_dead_card_does_not(cluster):
    for name in ("greedy", "drained", "unlucky"):
        jobs.create(cluster, name, ignores_disruption=name == "greedy")
    cluster.kubectl("apply", "-f", "-", text=json.dumps(jobs.service("web")))
    greedy, drained, unlucky = (jobs.running(cluster, n) for n in ("greedy", "drained", "unlucky"))
    replica = jobs.running(cluster, "web", "app")

    def card_of(pod):
        (device,) = cluster.record(pod)["containers"]["main"]
        return next(c["index"] for c in cards if c["uuid"] == device["uuid"])

    cards = cluster.get(paths.gpunodes("node-1"))["status"]["devices"]
    overuser = {"pid": jobs.process_of(cluster, 1, greedy), "memoryMiB": 14000}
    faults = {
        card_of(greedy): {"processes": [overuser]},
        (dead := card_of(unlucky)): {"events": [79]},
        (also_dead := card_of(replica)): {"events": [79]},
    }
    cluster.gpuctl("drain", "node-1", "--gpu", card := card_of(drained))
    jobs.inject(cluster, 1, faults)
    assert eventually(lambda: jobs.failure(cluster, "greedy")) == "BackoffLimitExceeded"
    assert cluster.events(greedy, "GpuMemoryEviction")
    assert eventually(lambda: cluster.events(unlucky, "GpuFaultEviction"))
    assert eventually(lambda: cluster.events(replica, "GpuFaultEviction"))
    cluster.kubectl("wait", "node/node-1", "--for=condition=GpuUnhealthy", "--timeout=60s")
    jobs.inject(cluster, 1, {})
    cluster.gpuctl("uncordon", "node-1", "--gpu", card, "--gpu", dead, "--gpu", also_dead)
    for name, first in {"drained": drained, "unlucky": unlucky}.items():
        eventually(lambda name=name, first=first: jobs.running(cluster, name) != first)
        assert jobs.status(cluster, name).get("failed", 0) == 0
    eventually(lambda: jobs.running(cluster, "web", "app") != replica)
    eventually(lambda: "Xid" not in cluster.kubectl("get", "gpunodes").stdout)
    cluster.kubectl("delete", "jobs,deployments", "--all")


def test_a_pod_and_a_job_whose_cpu_another_scheduler_takes_first_still_run(cluster):
    cluster.add_namespace("raced")
    quotas = paths.path("/api/v1", "resourcequotas", "raced")
    hard = {"requests.gpuctl.io/memory": "8Gi", "pods": "2"}  # with no room for a third
    cluster.post(quotas, {"metadata": {"name": "gpu"}, "spec": {"hard": hard}})
    eventually(lambda: cluster.get(f"{quotas}/gpu")["status"].get("used"))
    pod = plain("bare", {"gpuctl.io/memory": "4Gi", "cpu": "100m"}, "raced")
    pod["metadata"]["labels"] = {"run": "one"}
    pod["spec"] |= on_node(1) | {"restartPolicy": "Never"}
    job = {"backoffLimit": 0, "template": {"spec": dict(pod["spec"])}}
    term = {"topologyKey": "zone", "labelSelector": {}, "matchLabelKeys": ["run"]}
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    pod["spec"]["affinity"] = {"podAntiAffinity": apart}
    all_jobs = paths.path("/apis/batch/v1", "jobs", "raced")
    with races.crowded_out(cluster, "node-1", "raced", bindings=2):
        cluster.kubectl("apply", "-f", "-", text=json.dumps(pod))
        first = cluster.pod("bare", "raced")
        cluster.post(all_jobs, {"metadata": {"name": "job"}, "spec": job})
    eventually(lambda: cluster.events("bare", "Recreated"))
    assert served(cluster, "bare", "raced") == [(4096, 0)]
    again = cluster.pod("bare", "raced")
    assert again["metadata"]["annotations"]["gpuctl.io/recreated-from"] == first["metadata"]["uid"]
    assert again["spec"] == first["spec"] | {"nodeName": "node-1"}
    eventually(lambda: cluster.get(f"{all_jobs}/job")["status"].get("ready") == 1)
    assert not cluster.get(f"{all_jobs}/job")["status"].get("failed")
    assert not cluster.items(f"{paths.config_maps(NAMESPACE)}?labelSelector=gpuctl.io/lost-pod")
    cluster.kubectl("delete", "jobs,pods", "--all", "-n", "raced")


def test_only_a_token_with_the_right_is_told_of_tenants(cluster):
    cluster.create_pod(plain("secret", {"gpuctl.io/memory": "1Gi"}))
    node = cluster.record("secret")["node"]
    monitoring = yaml.safe_load_all(manifests(cluster, "--pod-monitor"))
    *needed, monitor = [o for o in monitoring if "metrics" in o["metadata"]["labels"].values()]
    cluster.kubectl("apply", "-f", "-", text=yaml.safe_dump_all(needed))
    source = monitor["spec"]["podMetricsEndpoints"][0]["authorization"]["credentials"]
    secret = paths.path("/api/v1", "secrets", NAMESPACE, source["name"])
    token = base64.b64decode(eventually(lambda: cluster.get(secret).get("data"))[source["key"]])
    (agent,) = [each for each in ready_pods(cluster, "agent") if each["spec"]["nodeName"] == node]

    def scrape(pod, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        url = f"http://{pod['status']['podIP']}:8879/metrics"
        return urllib3.request("GET", url, headers=headers)

    tenants = cluster.kubectl("create", "token", "default").stdout.strip()
    for pod in (agent, *ready_pods(cluster, "scheduler")):
        assert b"gpuctl_card_" in (public := scrape(pod).data) and b"namespace=" not in public
        assert scrape(pod, tenants).status == 403
    eventually(lambda: b'pod="secret"' in scrape(agent, token.decode()).data)
    served_to_it = (scrape(each, token.decode()).data for each in ready_pods(cluster, "scheduler"))
    assert any(b'namespace="default"' in each for each in served_to_it)
    cluster.kubectl("delete", "clusterrolebinding", "gpuctl-metrics")


def test_kubectl_shows_and_watches_the_cards(cluster):
    watch = cluster.start("watch", [cluster.tools / "bin/kubectl", "get", "gpus", "-w"])
    eventually(lambda: watch.log.count("Tesla T4") == 8)
    cluster.create_pod(plain("seen", {"gpuctl.io/memory": "2Gi"}))
    eventually(lambda: "2048/14972" in watch.log and "default/seen" in watch.log)
    watch.kill()
    assert "Tesla T4" in cluster.kubectl("get", "gpunodes").stdout
    eventually(
        lambda: (
            cluster.kubectl("get", "gpupods").stdout.partition("node-")[2].split()[1:3]
            == ["Holding", "2048"]
        )
    )
    one = cluster.kubectl("get", "gpu", "node-1-gpu2", "-o", "json").stdout
    assert json.loads(one)["spec"]["index"] == 2
    assert len(cluster.items(f"{GPUS}?fieldSelector=spec.nodeName=node-2")) == 4
    rows = cluster.gpuctl("status", "--by", "pod", "-o", "csv").stdout.splitlines()
    assert rows[1].startswith("default,seen,bound,node-")


def test_a_developer_sees_their_gpupods_and_cannot_change_them(cluster):
    cluster.kubectl("create", "rolebinding", "dev", "--clusterrole=edit", "--user=dev")
    cluster.create_pod(plain("mine", {"gpuctl.io/memory": "1Gi"}))
    eventually(lambda: "mine" in cluster.kubectl("get", "gpupods", "--as=dev").stdout)
    for forbidden in (("delete", "gpupod", "mine"), ("get", "gpupods", "-A")):
        assert "Forbidden" in cluster.kubectl(*forbidden, "--as=dev", check=False).stderr


def test_a_developer_learns_why_their_pod_waits(cluster):
    cluster.kubectl("create", "rolebinding", "eve", "--clusterrole=edit", "--user=eve")
    cluster.create_pod(plain("large", {"gpuctl.io/memory": "20Gi"}))
    describe = ("describe", "pod", "large", "--as=eve")
    eventually(lambda: "too small" in cluster.kubectl(*describe).stdout)


def test_a_developer_reads_their_own_queue_and_no_other(cluster):
    cluster.kubectl("create", "rolebinding", "fay", "--clusterrole=view", "--user=fay")
    for name, namespace in (("ours", "default"), ("theirs", "kube-public")):
        queue = specs.gpuqueue(name, {"guaranteed": 2}, namespaces=[namespace])
        cluster.post(paths.gpuqueues(), queue)
    shown = eventually(lambda: cluster.kubectl("get", "myqueue", "--as=fay").stdout)
    assert shown.splitlines()[1].split()[:2] == ["ours", "2"] and "theirs" not in shown
    for forbidden in (["gpuqueues"], ["myqueue", "-A"], ["myqueue", "-n", "kube-public"]):
        assert "Forbidden" in cluster.kubectl("get", *forbidden, "--as=fay", check=False).stderr
    cluster.delete(paths.gpuqueues())


def test_a_member_with_no_gpu_follows_its_group_where_the_namespace_opts_in(cluster):
    cluster.add_namespace("gangs", {"gpuctl.io/translate": "true"})
    for namespace, scheduler in (("gangs", "gpuctl"), ("default", "volcano")):
        marked = {"annotations": {"scheduling.k8s.io/group-name": "g"}, "schedulerName": "volcano"}
        launcher = specs.pod("launcher", gpu=None, namespace=namespace, **marked)
        path = f"{paths.pods(namespace)}?dryRun=All"
        admitted = eventually(lambda path=path, launcher=launcher: cluster.post(path, launcher))
        assert admitted["spec"]["schedulerName"].removesuffix("-direct") == scheduler


@pytest.mark.parametrize(
    ("recipe", "team", "bound"),
    [("inference", "serving", 3), ("notebooks", "hub", 2), ("training", "training", 4)],
)
def test_a_recipe_can_be_applied_as_it_is_written(cluster, recipe, team, bound):
    """Its image cannot be pulled here, so the pods get their cards and no further."""
    pods = paths.pods(team)
    cluster.kubectl("apply", "-f", ROOT / f"examples/recipes/{recipe}.yaml")
    try:
        eventually(lambda: len(cluster.items(f"{pods}?fieldSelector=spec.nodeName!=")) == bound)
    finally:
        cluster.kubectl("-n", team, "delete", "deployments,statefulsets,jobs", "--all")
        cluster.delete(paths.gpuqueues())
        eventually(lambda: cluster.delete(pods) or not cluster.items(pods))


def test_the_roles_cover_what_the_programs_and_a_viewer_read(cluster):
    mine = "--selector=app.kubernetes.io/name=gpuctl"
    logs = cluster.kubectl("-n", NAMESPACE, "logs", mine, "--all-containers", "--tail=-1").stdout
    assert "effective settings" in logs
    assert [line for line in logs.splitlines() if "is forbidden: User" in line] == []
    cluster.kubectl(
        "create", "clusterrolebinding", "cy", "--clusterrole=gpuctl-viewer", "--user=cy"
    )
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["users"][0]["user"]["as"] = "cy"
    (viewer := cluster.state / "viewer.kubeconfig").write_text(yaml.safe_dump(config))
    eventually(lambda: cluster.gpuctl("status", "--kubeconfig", viewer).stderr == "")


def test_the_leases_have_the_api_priority_of_kubernetes_own(cluster):
    counted = r'dispatched_requests_total{flow_schema="(gpuctl.*)",priority_level="(.*)"} [1-9]'
    assert dict(re.findall(counted, cluster.get("/metrics"))) == {
        "gpuctl-leader-election": "leader-election",
        "gpuctl-heartbeats": "node-high",
    }


def test_only_the_agent_needs_more_than_restricted_pod_security(cluster):
    label = "pod-security.kubernetes.io/enforce=restricted"
    done = cluster.kubectl(
        "label", "namespace", NAMESPACE, label, "--overwrite", "--dry-run=server"
    )
    assert set(re.findall(r"Warning: gpuctl-([a-z]+)", done.stderr)) == {"agent"}


def test_the_usage_api_refuses_the_unauthorised_and_the_forged(cluster):
    assert "Forbidden" in cluster.kubectl("get", "gpus", "--as=ann", check=False).stderr
    cluster.kubectl(
        "create", "clusterrolebinding", "bo", "--clusterrole=gpuctl-viewer", "--user=bo"
    )
    eventually(lambda: "node-1-gpu0" in cluster.kubectl("get", "gpus", "--as=bo").stdout)

    url = f"https://{ready_pods(cluster, 'scheduler')[0]['status']['podIP']}:9444{GPUS}"
    admin = {"X-Remote-User": "admin", "X-Remote-Group": "system:masters"}

    def status(certificate, headers):
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if certificate:
            context.load_cert_chain(
                *(cluster.state / f"pki/{certificate}.{end}" for end in ("crt", "key"))
            )
        with urllib3.PoolManager(ssl_context=context, cert_reqs="CERT_NONE", retries=False) as pool:
            try:
                return pool.request("GET", url, headers=headers).status
            except (urllib3.exceptions.SSLError, urllib3.exceptions.ProtocolError):
                return "no handshake"

    with pytest.warns(urllib3.exceptions.InsecureRequestWarning):
        assert status(None, admin) == 401
        assert status("admin", admin) == "no handshake"
        assert status("front-proxy", {"X-Remote-User": "ann"}) == 403
        assert status("front-proxy", admin) == 200


def test_the_certificate_rotates_without_a_restart(cluster):
    replicas = ready_pods(cluster, "scheduler")

    def certificates():
        return {ssl.get_server_certificate((each["status"]["podIP"], 9443)) for each in replicas}

    before = certificates()
    eventually(lambda: certificates().isdisjoint(before), every_s=1)
    secret = cluster.get(paths.path("/api/v1", "secrets", NAMESPACE, "gpuctl-tls"))
    context = ssl.create_default_context(cadata=base64.b64decode(secret["data"]["ca.crt"]).decode())
    with socket.create_connection((replicas[0]["status"]["podIP"], 9443)) as raw:
        context.wrap_socket(raw, server_hostname=f"gpuctl.{NAMESPACE}.svc").close()
    assert (
        cluster.create_pod(plain("after", {"gpuctl.io/gpu": "1"}))["spec"]["schedulerName"]
        == "gpuctl-direct"
    )
    now = ready_pods(cluster, "scheduler")
    assert [c["restartCount"] for each in now for c in each["status"]["containerStatuses"]] == [
        0
    ] * 4


def test_audit_finds_a_planted_double_booking(cluster):
    for name in ("one", "two"):
        spec = plain(name, {"gpuctl.io/memory": "10Gi"})
        spec["spec"] |= on_node(1)
        cluster.create_pod(spec)
        served(cluster, name)
    eventually(lambda: cluster.gpuctl("audit").stderr == "")
    record = cluster.record("two") | {"containers": cluster.record("one")["containers"]}
    planted = f"{auditor.RECORD}={json.dumps(record)}"
    cluster.kubectl("annotate", "pod", "two", planted, "--overwrite", f"--as={SERVE_USER}")
    done = cluster.gpuctl("audit", "-o", "json", check=False)
    assert done.returncode == 1
    findings = {each["check"]: each["pods"] for each in json.loads(done.stdout)["findings"]}
    assert findings["overbooked"] == ["default/one", "default/two"]
    assert findings["hand-off"] == ["default/two"]


def test_deleting_the_active_replica_loses_nothing(cluster):
    examples = list(yaml.safe_load_all((ROOT / "examples/playground.yaml").read_text()))
    cluster.kubectl("apply", "-f", ROOT / "examples/playground.yaml")
    for number in range(4):
        cluster.create_pod(plain(f"early-{number}", {"gpuctl.io/memory": "3Gi"}))
    holder = cluster.get(paths.leases(NAMESPACE, "gpuctl-scheduler"))["spec"]["holderIdentity"]
    cluster.delete(paths.pods(NAMESPACE, holder.partition("_")[0]), grace_s=5)
    for number in range(4):
        eventually(
            lambda n=number: cluster.create_pod(plain(f"late-{n}", {"gpuctl.io/memory": "3Gi"}))
        )
    for name in [f"{when}-{number}" for when in ("early", "late") for number in range(4)]:
        assert served(cluster, name) == [(3072, 0)]
    assert all(cluster.record(each["metadata"]["name"]) for each in examples)
    assert auditor.overbooked(cluster.items(paths.pods()), cluster.items(paths.gpunodes())) == []
    eventually(lambda: cluster.gpuctl("audit").stderr == "")


def test_a_node_is_released_once_its_pods_have_left(cluster):
    spec = plain("tenant", {"gpuctl.io/memory": "1Gi"})
    spec["spec"] |= on_node(2)
    cluster.create_pod(spec)
    served(cluster, "tenant")
    blocked = cluster.gpuctl("node", "release", "node-2", "--dry-run", check=False)
    assert (blocked.returncode, "default/tenant" in blocked.stdout) == (1, True)
    refused = cluster.gpuctl("drain", "node-2", check=False)
    assert (refused.returncode, "default/tenant stays" in refused.stdout) == (1, True)
    assert "deletionTimestamp" not in cluster.pod("tenant")["metadata"]
    assert "default/tenant evicted" in cluster.gpuctl("drain", "node-2", "--force").stdout
    assert "node-2 GPU 3 drained" in cluster.gpuctl("drain", "node-2", "--gpu", 3).stdout
    cluster.gpuctl("node", "release", "node-2")
    assert cluster.find(paths.gpunodes("node-2")) is None
    allocatable = cluster.get(paths.nodes("node-2"))["status"]["allocatable"]
    assert "gpuctl.io/memory" not in allocatable
    conditions = [
        each["type"] for each in cluster.get(paths.nodes("node-2"))["status"]["conditions"]
    ]
    assert "Ready" in conditions and "GpuUnhealthy" not in conditions
    eventually(
        lambda: (
            cluster.get(paths.nodes("node-2"))["status"]["allocatable"].get("gpuctl.io/gpu", "0")
            == "0"
        )
    )


def test_an_outage_refuses_only_gpuctls_pods(cluster):
    """https://github.com/Project-HAMi/HAMi/issues/653"""
    cluster.kubectl("-n", NAMESPACE, "scale", "deployment/gpuctl-scheduler", "--replicas=0")
    replicas = f"{paths.pods(NAMESPACE)}?labelSelector=app.kubernetes.io/component=scheduler"
    eventually(lambda: not cluster.items(replicas))  # one that is stopping may still answer
    eventually(
        lambda: "unavailable" in cluster.kubectl("get", "--raw", GPUS, check=False).stderr.lower()
    )
    assert "admit.gpuctl.io" in refusal(cluster, plain("gpu", {"gpuctl.io/gpu": "1"}))
    escapee = plain("cpu")
    escapee["spec"] |= on_node(1)
    cluster.create_pod(escapee)
    cluster.output("cpu")
    assert "GPUs" in cluster.gpuctl("status").stdout
    audit = cluster.gpuctl("audit", check=False)
    assert "serve's ledger" in audit.stderr
    assert (audit.returncode, "unguarded on node-1: default/cpu" in audit.stdout) == (1, True)
    cluster.kubectl("-n", NAMESPACE, "scale", "deployment/gpuctl-scheduler", "--replicas=1")
    eventually(lambda: cluster.create_pod(plain("gpu", {"gpuctl.io/gpu": "1"})))


def test_new_manifests_with_a_supplied_certificate_roll_out_under_running_pods(cluster, tmp_path):
    eventually(lambda: cluster.create_pod(plain("old", {"gpuctl.io/memory": "1Gi"})))
    served(cluster, "old")
    key, certificate = tmp_path / "tls.key", tmp_path / "tls.crt"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mine -days 2 -addext"
    name = f"subjectAltName=DNS:gpuctl.{NAMESPACE}.svc"
    subprocess.run(
        [*command.split(), name, "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    files = [f"--from-file={each}" for each in (key, certificate, f"ca.crt={certificate}")]
    cluster.kubectl("-n", NAMESPACE, "create", "secret", "generic", "mine", *files)
    changed = manifests(cluster, "--emulate", "4xt4", "--supplied-tls", "mine")
    cluster.kubectl("apply", "-f", "-", text=changed)
    rolled_out(cluster)
    replicas = ready_pods(cluster, "scheduler")
    presented = [ssl.get_server_certificate((each["status"]["podIP"], 9443)) for each in replicas]
    assert presented == [certificate.read_text()] * 2
    assert len({each["spec"]["nodeName"] for each in replicas}) == 2
    eventually(lambda: cluster.create_pod(plain("new", {"gpuctl.io/memory": "1Gi"})))
    assert served(cluster, "new") == [(1024, 0)]
    eventually(lambda: "default/old" in cluster.kubectl("get", "gpus").stdout)
    assert cluster.pod("old")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_uninstalling_waits_for_the_tenants_and_leaves_only_queues_and_cordons(cluster):
    flags = ("--emulate", "4xt4", "--supplied-tls", "mine", "--uninstall")
    cluster.post(paths.gpuqueues(), specs.gpuqueue("team"))
    cluster.gpuctl("cordon", "node-1", "--gpu", 3, "--reason", "fan")
    cluster.create_pod(plain("last", {"gpuctl.io/memory": "1Gi"}))
    cluster.record("last")
    refused = cluster.gpuctl("manifests", *flags, check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "node-1 has default/last; run `gpuctl drain node-1`" in refused.stderr
    pool = ("-l", "gpuctl.io/enabled=true", "--max-unavailable", 1, "--wait-for-jobs", "2s")
    said = cluster.gpuctl("drain", *pool, "--force").stdout
    assert "default/last evicted" in said and "node-1 drained" in said
    cluster.gpuctl("node", "release", "node-1")
    cluster.kubectl("delete", "--timeout=240s", "-f", "-", text=manifests(cluster, *flags))
    assert "fan" in str(cluster.get(paths.nodes("node-1"))["metadata"]["annotations"])
    assert cluster.find(paths.gpuqueues("team"))
    cluster.kubectl("delete", "crd", "--selector=app.kubernetes.io/name=gpuctl")
    eventually(lambda: leftovers(cluster) == [])
    after = cluster.create_pod(plain("after", {"gpuctl.io/gpu": "1"}))
    assert after["spec"]["schedulerName"] == "default-scheduler"
