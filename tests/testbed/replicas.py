"""Replicas as in the manifests: a kube-scheduler that campaigns, and a `serve` beside it."""

import os
import signal

import yaml

from gpuctl.install.scheduler import scheduler_config
from tests.testbed.cluster import GPUCTL
from tests.testbed.processes import free_port

NAMESPACE = "gpuctl-system"
# kube-scheduler campaigns under its host name, so each needs one of its own.
_OWN_HOST_NAME = ["unshare", "--uts", *(["--map-root-user"] if os.geteuid() else [])]


class Replica:
    def __init__(self, cluster, name, *flags, dra=False):
        port = free_port()
        command = [
            *GPUCTL,
            "serve",
            "--listen",
            f"127.0.0.1:{port}",
            "--replica-name",
            name,
            *flags,
        ]
        self.serve = cluster.start(f"serve-{name}", command, port=port)
        config = scheduler_config(self.serve.url, lease_namespace=NAMESPACE, dra=dra)
        config["clientConnection"]["kubeconfig"] = str(cluster.kubeconfig)
        config["leaderElection"] |= {
            "leaseDuration": "6s",
            "renewDeadline": "4s",
            "retryPeriod": "1s",
        }
        config["podMaxBackoffSeconds"] = 2
        path = cluster.state / f"scheduler-{name}.yaml"
        path.write_text(yaml.safe_dump(config))
        script = f"hostname {name} && exec kube-scheduler --secure-port=0 --config={path}"
        self.scheduler = cluster.start(f"scheduler-{name}", [*_OWN_HOST_NAME, "sh", "-c", script])

    def is_active(self):
        return self.serve.is_ready() and self.serve.metric("gpuctl_active") == 1

    def pause(self):
        for process in (self.serve, self.scheduler):
            process.signal(signal.SIGSTOP)

    def resume(self):
        for process in (self.serve, self.scheduler):
            process.signal(signal.SIGCONT)

    def revive(self):
        """As the kubelet would. A scheduler exits when it loses the Lease."""
        for process in (self.serve, self.scheduler):
            if not process.running:
                process.start()
