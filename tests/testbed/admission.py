"""The manifests without their pods, so that processes stand behind the real webhook and rights."""

import json

import yaml

from gpuctl.kube import paths
from tests.testbed.installed import NAMESPACE, manifests
from tests.testbed.processes import free_port

CONTROL_PLANE = "192.0.2.1"  # in the cluster's private network; see cluster.sh


def apply_without_pods(cluster, *flags):
    objects = [*yaml.safe_load_all(manifests(cluster, "--emulate", "4xt4", *flags))]
    objects = [each for each in objects if each["kind"] not in ("Deployment", "DaemonSet")]
    del next(each for each in objects if each["kind"] == "Service")["spec"]["selector"]
    cluster.kubectl("apply", "-f", "-", text=yaml.safe_dump_all(objects))


def token_of(cluster, component, *flags):
    command = ("-n", NAMESPACE, "create", "token", f"gpuctl-{component}", *flags)
    return cluster.kubectl(*command).stdout.strip()


def kubeconfig_of(cluster, component):
    """A file with which a process has that component's service account."""
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": token_of(cluster, component, "--duration=2h")}
    (path := cluster.state / f"gpuctl-{component}.{len(cluster.processes)}.kubeconfig").write_text(
        json.dumps(config)
    )
    return path


def replica(cluster, name, *flags):
    """A `serve` under its service account, which is one more endpoint of the Service."""
    kubeconfig = kubeconfig_of(cluster, "scheduler")
    ports = {"webhook": free_port(), "usage": free_port()}
    serve = cluster.serve(
        *("--kubeconfig", kubeconfig, "--tls-secret", "gpuctl-tls"),
        *(f"--{port}-listen={CONTROL_PLANE}:{number}" for port, number in ports.items()),
        *flags,
    )
    endpoints = {
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": "gpuctl"}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [CONTROL_PLANE]}],
        "ports": [{"name": port, "port": number} for port, number in ports.items()],
    }
    cluster.post(paths.path("/apis/discovery.k8s.io/v1", "endpointslices", NAMESPACE), endpoints)
    return serve
