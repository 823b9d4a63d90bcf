"""`gpuctl manifests` with no cluster."""

import re

import pytest
import yaml

from gpuctl.scheduling.rules import KINDS
from tests.fleets import bind, machine, owned, replica
from tests.install.printed import (
    REFUSED_IN_PODS,
    REFUSED_SETTINGS,
    by_name,
    may,
    may_proxy,
    pod_of,
    printed,
    scheduler_image,
    with_settings,
)
from tests.running import ROOT, run, simulate


def refusal(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    return result.stderr


def test_manifests_are_repeatable_hold_no_secret_and_follow_their_flags():
    flags = ("--namespace", "sharing", "--image", "mine:1", "--kubernetes-version", "1.34")
    text = run("manifests", *flags).stdout
    assert text == run("manifests", *flags).stdout
    assert "gpuctl-system" not in text and text.count("image: mine:1") == 3
    assert "Secret" not in {each["kind"] for each in by_name(text).values()}


@pytest.mark.parametrize(
    ("given", "tag", "proxy"),
    [
        ("1.34", "v1.34.3", False),
        ("1.34.1", "v1.34.1", False),
        ("v1.32.5-gke.1", "v1.32.5", True),
        ("v1.31.4+k3s1", "v1.31.4", True),
        ("1.40", "v1.40.0", False),
    ],
)
def test_the_version_flag_selects_the_scheduler_and_the_kubelet_right(given, tag, proxy):
    objects = printed("--kubernetes-version", given)
    assert scheduler_image(objects) == f"registry.k8s.io/kube-scheduler:{tag}"
    assert may_proxy(objects) == proxy


def test_older_kubelets_keep_their_right_under_a_newer_control_plane():
    objects = printed("--oldest-kubelet", "1.31")
    assert may_proxy(objects) and may(objects, "ClusterRole/gpuctl-agent", "get", "nodes/pods")
    assert not may_proxy(printed("--oldest-kubelet", "v1.33.1-eks-1"))


@pytest.mark.parametrize(("settings", "named"), REFUSED_SETTINGS, ids=str)
@pytest.mark.parametrize("command", ["manifests", "dump-config"])
def test_a_setting_that_a_program_would_refuse_is_not_printed(command, settings, named, tmp_path):
    assert re.search(named, refusal(command, *with_settings(tmp_path, settings)))


@pytest.mark.parametrize(("settings", "named"), REFUSED_IN_PODS, ids=str)
def test_a_setting_that_clashes_with_the_pods_is_refused(settings, named, tmp_path):
    assert named in refusal("manifests", *with_settings(tmp_path, settings))
    assert run("dump-config", *with_settings(tmp_path, settings)).exit_code == 0


def test_two_certificates_or_a_machine_file_are_refused(tmp_path):
    flags = with_settings(tmp_path, {"tlsSecret": "kept"})
    assert "tlsSecret" in refusal("manifests", *flags, "--supplied-tls", "mine")
    assert "no machine file" in refusal("manifests", "--emulate", ROOT / "examples/machine.yaml")


def test_a_setting_that_the_manifests_outrank_gets_a_warning(tmp_path):
    settings = {"nodeName": "a", "metricsListen": "127.0.0.1:9000", "namespace": "other"}
    result = run("manifests", "--kubernetes-version", "1.34", *with_settings(tmp_path, settings))
    assert result.exit_code == 0
    assert [key for key in settings if key not in result.stderr] == []


def test_the_releases_whole_settings_file_installs():
    objects = printed("--config", ROOT / "tests/formats/settings-1.yaml")
    assert yaml.safe_load(objects["ConfigMap/gpuctl"]["data"]["gpuctl.yaml"]) == {
        "delivery": "variable"
    }


@pytest.mark.parametrize(
    ("flag", "value", "fix"),
    [
        ("--kubernetes-version", "1.28", "1.31 or later"),
        ("--kubernetes-version", "latest", "such as 1.34"),
        ("--kubernetes-version", "", "such as 1.34"),
        ("--oldest-kubelet", "old", "such as 1.34"),
        ("--toleration", "a=b:Never", "NoSchedule"),
        ("--node-selector", "pool", "KEY=VALUE"),
        ("--node-selector", "pool=a,pool=b", "keep one"),
        ("--agent-node-selector", "a b=c", "KEY=VALUE"),
        ("--pull-secret", "My_Secret", "lower-case"),
        ("--runtime-class", "NVIDIA", "lower-case"),
        ("--resources", "server.limits.memory=1Gi", "serve.limits.memory"),
        ("--resources", "serve.limits.memory=1GB", "1Gi"),
        ("--resources", "serve.limits.memory=100Mi", "lower serve.requests.memory"),
    ],
)
def test_a_bad_flag_is_named_with_its_fix(flag, value, fix):
    message = refusal("manifests", flag, value)
    assert flag in message and fix in message


def test_the_pod_flags_reach_their_pods():
    objects = printed(
        *("--toleration", "system=true:NoSchedule,spot", "--node-selector", "pool=system"),
        *("--agent-node-selector", "nvidia.com/gpu.deploy.client=true", "--pull-secret", "mine"),
        *("--resources", "agent.limits.memory=1Gi", "--runtime-class", "nvidia"),
    )
    for component in ("scheduler", "controller"):
        pod = pod_of(objects, component)
        assert pod["nodeSelector"] == {"pool": "system"}
        assert pod["imagePullSecrets"] == [{"name": "mine"}]
        assert pod["tolerations"] == [
            {"key": "system", "operator": "Equal", "value": "true", "effect": "NoSchedule"},
            {"key": "spot", "operator": "Exists"},
        ]
    agent = pod_of(objects, "agent")
    assert agent["nodeSelector"].keys() == {"gpuctl.io/enabled", "nvidia.com/gpu.deploy.client"}
    assert agent["imagePullSecrets"] == [{"name": "mine"}]
    assert agent["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
    assert agent["runtimeClassName"] == "nvidia"
    assert objects["ConfigMap/gpuctl"]["data"]["gpuctl.yaml"] == "podRuntimeClass: nvidia\n"


def test_the_ports_follow_the_settings_and_the_api_service_is_optional(tmp_path):
    settings = {"webhookListen": ":10250", "usageListen": "", "listen": "127.0.0.1:7000"}
    objects = printed(*with_settings(tmp_path, settings))
    assert objects["Service/gpuctl"]["spec"]["ports"] == [
        {"name": "webhook", "port": 9443, "targetPort": 10250}
    ]
    passed = {"--webhook-listen=:10250", "--usage-listen=", "--listen=127.0.0.1:7000"}
    assert passed <= set(pod_of(objects, "scheduler")["containers"][0]["args"])
    assert "//127.0.0.1:7000/" in objects["ConfigMap/gpuctl"]["data"]["scheduler.yaml"]
    assert not any(name.startswith("APIService") for name in objects)


def test_another_kubelet_root_moves_all_but_the_device_plugins_folder(tmp_path):
    folder = "/var/lib/k0s/kubelet/pod-resources"
    volumes = pod_of(printed(*with_settings(tmp_path, {"podResourcesDir": folder})), "agent")
    paths = {each["hostPath"]["path"] for each in volumes["volumes"] if "hostPath" in each}
    assert {folder, "/var/lib/kubelet/device-plugins"} <= paths
    assert "/var/lib/k0s/kubelet/plugins_registry" in paths


def test_only_the_cdi_folder_that_is_written_must_be_writable():
    """Talos has a read-only /etc, where a mount that makes its folder fails the pod."""
    volumes = pod_of(printed(), "agent")["volumes"]
    paths = [each["hostPath"]["path"] for each in volumes if "hostPath" in each]
    assert [path for path in paths if "cdi" in path] == ["/var/run/cdi"]


def test_the_agent_is_critical_and_has_the_quota_that_gke_demands():
    objects = printed()
    (scope,) = objects["ResourceQuota/gpuctl-agent"]["spec"]["scopeSelector"]["matchExpressions"]
    assert scope["values"] == [pod_of(objects, "agent")["priorityClassName"]]
    assert scope["values"] == ["system-node-critical"]


def test_each_account_may_use_the_openshift_constraint_that_its_pod_needs():
    objects = printed()
    for component, constraint in (
        ("scheduler", "nonroot-v2"),
        ("controller", "nonroot-v2"),
        ("agent", "privileged"),
    ):
        rules = objects[f"Role/gpuctl-{component}"]["rules"]
        assert [rule["resourceNames"] for rule in rules if "use" in rule["verbs"]] == [[constraint]]


def test_the_operators_nri_plugin_is_asked_for_the_agents_container():
    """cmd/nvidia-ctk-installer/container/runtime/nri/plugin.go in NVIDIA's container toolkit."""
    template = printed()["DaemonSet/gpuctl-agent"]["spec"]["template"]
    (agent,) = template["spec"]["containers"]
    asked = template["metadata"]["annotations"][f"nvidia.cdi.k8s.io/container.{agent['name']}"]
    assert asked == "management.nvidia.com/gpu=all"
    assert "runtimeClassName" not in template["spec"]


def test_the_scheduler_and_a_viewer_may_read_what_the_placement_rules_need():
    objects = printed()
    for kind in KINDS:
        assert may(objects, "ClusterRole/gpuctl-viewer", "list", kind.plural)
        assert kind.admission or may(objects, "ClusterRole/gpuctl-scheduler", "watch", kind.plural)
    for plural in ("resourceslices", "resourceclaims", "deviceclasses", "devicetaintrules"):
        assert may(objects, "ClusterRole/gpuctl-viewer", "list", plural)


def test_the_roles_for_people_change_nothing():
    objects = printed()
    for role in ("viewer", "tenant"):
        rules = objects[f"ClusterRole/gpuctl-{role}"]["rules"]
        assert {verb for rule in rules for verb in rule["verbs"]} <= {"get", "list", "watch"}


def test_dra_adds_a_profile_and_the_rights_to_claims(tmp_path):
    def profiles(*flags):
        config = yaml.safe_load(run("manifests", "--only", "scheduler-config", *flags).stdout)
        return {
            each["schedulerName"]: "DynamicResources" in str(each) for each in config["profiles"]
        }

    settings = with_settings(tmp_path, {"handOff": "dra"})
    assert profiles() == {"gpuctl": False}
    assert profiles(*settings) == {"gpuctl": True, "gpuctl-claims": False}
    for objects, allowed in ((printed(), False), (printed(*settings), True)):
        assert may(objects, "ClusterRole/gpuctl-scheduler", "create", "resourceclaims") == allowed
        assert may(objects, "ClusterRole/gpuctl-agent", "get", "resourceclaims") == allowed
        assert not may(objects, "ClusterRole/gpuctl-agent", "patch", "resourceclaims/status")


def test_dra_is_refused_on_a_cluster_that_lacks_it():
    result = run("manifests", "--kubernetes-version", "1.33", "--hand-off", "dra")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "needs Kubernetes 1.34 or later" in result.stderr


def test_serve_may_end_a_borrower_in_any_namespace_and_follow_the_namespaces():
    objects, role = printed(), "ClusterRole/gpuctl-scheduler"
    assert may(objects, role, "delete", "pods") and may(objects, role, "patch", "pods/status")
    assert may(objects, role, "list", "namespaces") and may(objects, role, "watch", "namespaces")


@pytest.mark.parametrize("component", ["scheduler", "controller"])
def test_its_own_pods_do_not_keep_a_node_from_being_emptied(component):
    objects = []
    for node in ("a", "b"):
        own = printed()[f"Deployment/gpuctl-{component}"]["spec"]["template"]
        own["metadata"] |= {"name": f"{component}-{node}", "namespace": "gpuctl-system"}
        own = owned({"apiVersion": "v1", "kind": "Pod", **own}, name=component)
        tenant = replica(node, 0, "plain", memory="5Gi")
        objects += [*machine(node, "small"), bind(own, node), bind(tenant, node)]
    # The replicas keep apart, so one of them needs a third node to go to.
    objects += [*machine("c", "small"), bind(replica("c", 0, "plain", gpu=1), "c")]
    assert simulate("--repack", objects=objects)["repack"]["nodesFreed"] == 1
