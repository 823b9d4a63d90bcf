"""Losing a race for a node's CPU for real: Bindings are held up while another pod takes it all."""

import contextlib
import socket
import threading

from gpuctl.kube import paths
from tests.testbed import auditor, specs
from tests.testbed.cluster import ApiFailure
from tests.testbed.waiting import eventually

_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
_LABEL = "slow-bindings"


@contextlib.contextmanager
def crowded_out(cluster, node, namespace, bindings):
    """The pods that the block creates get to that node second. Its CPU is free again afterwards."""
    with _held_bindings(cluster, namespace) as held:
        yield
        eventually(lambda: len(held) == bindings, "the Bindings to be under way")
        cpus = cluster.get(paths.nodes(node))["status"]["allocatable"]["cpu"]
        there = cluster.items(f"{paths.pods()}?fieldSelector=spec.nodeName={node}")
        used = sum(map(_cpu_milli, filter(auditor.is_live, there)))
        hog = specs.container(gpu=None, cpu=f"{_milli(cpus) - used}m")
        cluster.create_pod(specs.pod("hog", hog, nodeName=node, schedulerName="other"))
        eventually(lambda: cluster.pod("hog")["status"].get("startTime"))
    query = f"{paths.path('/api/v1', 'events', namespace)}?fieldSelector=reason=OutOfcpu"
    eventually(lambda: len(cluster.items(query)) >= bindings, "the kubelet to fail them")
    cluster.delete(paths.pods("default", "hog"), grace_s=1)


@contextlib.contextmanager
def _held_bindings(cluster, namespace):
    """A webhook that never answers. Yields its open calls, which pass when the block ends."""
    held = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hook = {
            "name": "slow.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Ignore",
            "clientConfig": {"url": f"https://127.0.0.1:{listener.getsockname()[1]}/"},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
                | {"resources": ["pods/binding"]}
            ],
        }
        probed, holds = threading.Event(), threading.Event()

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    call, _ = listener.accept()
                    if holds.is_set():
                        held.append(call)
                    else:
                        probed.set()
                        call.close()

        def is_called():
            binding = {"metadata": {"name": "nobody"}, "target": {"name": "nowhere"}}
            with contextlib.suppress(ApiFailure):
                cluster.post(f"{paths.pods(namespace, 'nobody')}/binding", binding)
            return probed.is_set()

        threading.Thread(target=accept, daemon=True).start()
        cluster.post(_WEBHOOKS, {"metadata": {"name": _LABEL}, "webhooks": [hook]})
        try:
            eventually(is_called, "the webhook to be in force")
            holds.set()
            yield held
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            for call in held:
                call.close()
            cluster.delete(f"{_WEBHOOKS}/{_LABEL}")


def _cpu_milli(pod):
    requests = (each["resources"].get("requests", {}) for each in pod["spec"]["containers"])
    return sum(_milli(each.get("cpu", "0")) for each in requests)


def _milli(amount):
    return int(amount[:-1]) if amount.endswith("m") else 1000 * int(amount)
