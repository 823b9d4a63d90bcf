"""The Helm chart gives what `gpuctl manifests` prints."""

import json
import re
import subprocess
import sys
import tomllib

import click
import pytest
import yaml

from gpuctl.cli.manifests import manifests
from tests.install.printed import (
    REFUSED_IN_PODS,
    REFUSED_SETTINGS,
    by_name,
    printed,
    scheduler_image,
    with_settings,
)
from tests.running import ROOT, run
from tests.testbed import specs, tools

CHART = ROOT / "packaging/chart"

# Each case has the values, and the flags that mean the same. Both get the values' settings.
CASES = {
    "defaults": ({}, ""),
    "the pods' options": (
        {
            "image": {"repository": "example.com:5000/gpuctl", "tag": "7"},
            "schedulerImage": "example.com/kube-scheduler:v1.34.3",
            "imagePullSecrets": [{"name": "one"}, {"name": "2"}],
            "replicas": 3,
            "tolerations": [
                {"key": "system", "operator": "Equal", "value": "true", "effect": "NoSchedule"},
                {"key": "spot", "operator": "Exists"},
            ],
            "nodeSelector": {"pool": "system", "size": "8"},
            "agentNodeSelector": {"nvidia.com/gpu.deploy.client": True},
            "resources": {
                "serve": {"requests": {"cpu": "1"}, "limits": {"memory": "2Gi"}},
                "kube-scheduler": {"limits": {"cpu": "2"}},
                "controller": {"requests": {"memory": "1Gi"}},
                "agent": {"limits": {"ephemeral-storage": "1Gi"}},
            },
            "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
            "prometheusRule": {"enabled": True, "labels": {"release": "rules"}},
            "podAnnotations": {"example.com/list": "a,b=c", "scrape": True, "port": 12345678},
            "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
        },
        "--image example.com:5000/gpuctl:7 --scheduler-image example.com/kube-scheduler:v1.34.3 "
        "--pull-secret one --pull-secret 2 --replicas 3 --toleration system=true:NoSchedule,spot "
        "--node-selector pool=system,size=8 "
        "--agent-node-selector nvidia.com/gpu.deploy.client=true "
        "--resources serve.requests.cpu=1,serve.limits.memory=2Gi,kube-scheduler.limits.cpu=2 "
        "--resources controller.requests.memory=1Gi,agent.limits.ephemeral-storage=1Gi "
        "--pod-monitor-label release=prometheus --prometheus-rule-label release=rules "
        "--pod-annotation example.com/list=a,b=c --pod-annotation scrape=true "
        "--pod-annotation port=12345678 "
        '--affinity {"nodeAffinity":{"preferredDuringSchedulingIgnoredDuringExecution":[]}}',
    ),
    "the cluster's options": (
        {
            "oldestKubelet": 1.31,
            "runtimeClass": "nvidia",
            "suppliedTls": "mine",
            "hideGpus": False,
            "hostNetwork": True,
            "podMonitor": {"enabled": True},
            "prometheusRule": {"enabled": True},
            "affinity": {"podAntiAffinity": {}},
            "settings": {"webhookListen": ":10250", "usageListen": "", "metricsListen": ":9000"},
        },
        "--oldest-kubelet 1.31 --runtime-class nvidia --supplied-tls mine --no-hide-gpus "
        '--host-network --pod-monitor --prometheus-rule --affinity {"podAntiAffinity":{}}',
    ),
    "an old cluster, emulated": (
        {"kubernetesVersion": 1.31, "settings": {"emulate": "4xt4", "usageListen": ":8443"}},
        "--kubernetes-version 1.31 --emulate 4xt4",
    ),
    "settings of every type": (
        {
            "kubernetesVersion": "v1.34.1-gke.7",
            "runtimeClass": "agents",
            "settings": {
                "policy": "binpack",
                "pools": [specs.pool("t4", tolerations=[{"key": "gpu", "operator": "Exists"}])],
                "preemption": False,
                "metricsAuth": "none",
                "holdSeconds": 2.5,
                "graceSeconds": 60.0,
                "tlsLifetimeSeconds": 31536000,
                "ignoredXids": [79, "48"],
                "tolerateTaints": [],
                "podRuntimeClass": "tenants",
                "listen": "[::1]:7000",
                "context": "mine",
                "delivery": "cdi",
                "cdiDirs": ["/run/cdi"],
                "stateDir": "/run/é & <it>",
                "kubeletDir": "/data/kubelet",
                "kubeletCaFile": "/etc/kubelet-ca.crt",
                "hostRoot": "/host",
                "limitLibraryImage": "example.com/hami:v2.10.0",
                "limitLibraryDir": "/opt/gpuctl",
            },
        },
        "--kubernetes-version v1.34.1-gke.7 --runtime-class agents",
    ),
    "DRA": (
        {"settings": {"handOff": "dra", "delivery": "variable", "kubeletDir": "/data/kubelet/"}},
        "--hand-off dra",
    ),
    "other folders": (
        {
            "settings": {
                "delivery": "variable",
                "podResourcesDir": "/var/lib/k0s/kubelet/pod-resources",
                "kubeletCaFile": "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt",
                "cgroupRoot": "/run/gpuctl",
            }
        },
        "",
    ),
}


def helm(*arguments, values=None):
    command = [tools.helm(), *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def rendered(values, namespace="gpuctl-system", cluster="1.34.3"):
    flags = ("--namespace", namespace, "--kube-version", cluster)
    done = helm("template", "gpuctl", *flags, values={"createNamespace": True} | values)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def meaning(objects):
    """Helm and PyYAML do not quote alike, so the ConfigMap's files are compared as data."""
    files = objects["ConfigMap/gpuctl"]["data"]
    files |= {name: yaml.safe_load(text) for name, text in files.items()}
    return objects


@pytest.mark.parametrize(("values", "flags"), CASES.values(), ids=CASES)
def test_the_chart_equals_the_manifests(values, flags, tmp_path):
    wanted = printed(*flags.split(), *with_settings(tmp_path, values.get("settings", {})))
    assert meaning(by_name(rendered(values))) == meaning(wanted)


@pytest.mark.parametrize("namespace", ["sharing", "123", "kube-system"])
def test_they_are_equal_in_any_namespace(namespace):
    wanted = printed("--namespace", namespace, "--hide-gpus", "--pod-monitor")
    assert meaning(by_name(rendered({"podMonitor": {"enabled": True}}, namespace))) == meaning(
        wanted
    )


def test_every_flag_and_every_value_is_among_the_cases():
    flags = {
        flag for each in manifests.params if isinstance(each, click.Option) for flag in each.opts
    }
    flags -= {"--only", "--extender-url", "--kubeconfig", "--context", "--config", "--namespace"}
    flags = flags - {"--uninstall", "--hide-gpus"} | {"--no-hide-gpus"}
    assert flags <= {word for _, given in CASES.values() for word in given.split()}
    values = yaml.safe_load((CHART / "values.yaml").read_text()).keys()
    used = {name for given, _ in CASES.values() for name in given}
    assert values - used == {"createNamespace", "pluginPolicies"}


@pytest.mark.parametrize(
    ("settings", "restarted"),
    [
        ({"policy": "binpack"}, {"scheduler"}),
        ({"overuseSeconds": 60}, {"agent"}),
        ({"graceSeconds": 60}, {"controller"}),
        ({"handOff": "dra"}, {"scheduler", "agent"}),
        ({"logLevel": "debug"}, {"scheduler", "controller", "agent"}),
    ],
)
def test_a_setting_restarts_only_the_pods_that_read_it(settings, restarted, tmp_path):
    before, after = printed(), printed(*with_settings(tmp_path, settings))
    workloads = [name for name in before if name.startswith(("Deployment/", "DaemonSet/"))]
    assert {
        name.rpartition("-")[2] for name in workloads if before[name] != after[name]
    } == restarted


@pytest.mark.parametrize(
    "flags", ["--affinity [", "--affinity zone=a", '--affinity {"node":{}}', "--pod-annotation a"]
)
def test_a_flag_that_cannot_be_meant_is_named(flags):
    result = run("manifests", "--kubernetes-version", "1.34", *flags.split())
    assert (result.exit_code, flags.split()[0] in result.stderr) == (2, True)


def test_a_whole_dumped_configuration_passes_through():
    settings = yaml.safe_load(run("dump-config").stdout)
    assert rendered({"settings": settings}) == rendered({})


def test_two_renderings_are_identical():
    for values, _ in list(CASES.values())[1:3]:
        assert rendered(values) == rendered(values)


@pytest.mark.parametrize(
    ("cluster", "tag"), [("v1.33.5-eks-1", "v1.33.5"), ("1.34.0", "v1.34.3"), ("1.40", "v1.40.0")]
)
def test_the_scheduler_follows_the_cluster(cluster, tag):
    assert scheduler_image(by_name(rendered({}, cluster=cluster))).endswith(f":{tag}")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        *(({"settings": each}, named) for each, named in REFUSED_SETTINGS + REFUSED_IN_PODS),
        ({"settings": {"namespace": "other"}}, "--namespace"),
        ({"kubernetesVersion": "1.28"}, "1.31 or later"),
        ({"toleration": []}, "toleration"),
        ({"resources": {"serve": {"limits": {"memory": "1GB"}}}}, "1GB"),
    ],
    ids=str,
)
def test_a_bad_value_is_refused(values, named):
    done = helm("template", "gpuctl", values=values)
    assert done.returncode == 1 and re.search(named, done.stderr), done.stderr


def test_a_policy_of_the_users_image_can_be_named():
    assert "policy: mine" in rendered({"pluginPolicies": ["mine"], "settings": {"policy": "mine"}})


def test_the_chart_passes_lint_and_has_the_programs_version():
    done = helm("lint", "--strict", "--kube-version", "1.34.3")
    assert done.returncode == 0, done.stdout
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version


def test_the_generated_files_are_current():
    command = [sys.executable, ROOT / "packaging/generate_chart.py", "--check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_dra_is_refused_on_a_cluster_that_lacks_it():
    done = helm("template", "--kube-version", "1.33.4", values={"settings": {"handOff": "dra"}})
    assert done.returncode and "needs Kubernetes 1.34 or later" in done.stderr
