"""A two-node cluster with gpuctl installed on emulated cards, for as long as a shell lasts.

``sudo .venv/bin/python -m tests.testbed.playground [COMMAND...]``
"""

import os
import subprocess
import sys
from pathlib import Path

from tests.testbed import tools
from tests.testbed.cluster import Cluster
from tests.testbed.installed import install

WELCOME = """
gpuctl is running on two nodes of four emulated T4s. Try:

    kubectl apply -f examples/playground.yaml
    kubectl get gpus
    gpuctl status

Its pods do no work, so they are idle after a minute:

    gpuctl status --idle 1m

This kills the first card of node-1. A tenant that has an owner is moved:

    echo '{"cards": {"0": {"events": [79]}}}' > $NODE_1_FAULTS
    kubectl get gpus -o wide

Leave this shell to stop the cluster.
"""


def main(command):
    if reason := tools.why_no_kubelets():
        sys.exit(f"playground: {reason}")
    print("Starting the cluster; the first run also builds gpuctl's image.", file=sys.stderr)
    with Cluster(kubelets=2) as cluster:
        install(cluster, "--emulate", "4xt4")
        if not command:
            print(WELCOME, file=sys.stderr)
        env = cluster.env | {"PATH": f"{Path(sys.executable).parent}:{cluster.env['PATH']}"}
        (folder := cluster.root_of(1) / "run/gpuctl/emulator").mkdir(exist_ok=True)
        env["NODE_1_FAULTS"] = str(folder / "faults.json")
        return subprocess.run(command or [os.environ.get("SHELL", "sh")], env=env).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
