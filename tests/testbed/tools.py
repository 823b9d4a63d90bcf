"""Fetching the cluster's programs. As a script, it prints the folder that holds them."""

import asyncio
import fcntl
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

KUBERNETES_VERSION = "1.34.3"
CLUSTER_SH = Path(__file__).with_name("cluster.sh")


def why_no_control_plane():
    """The reason why this host cannot run a cluster, or None."""
    if sys.platform != "linux":
        return "the test cluster needs Linux"
    missing = [name for name in ("bash", "curl", "openssl", "setsid") if not shutil.which(name)]
    return f"the test cluster needs {', '.join(missing)}" if missing else None


@functools.cache
def why_no_kubelets():
    """The reason why this host cannot run real nodes, or None."""
    if reason := why_no_control_plane():
        return reason
    if os.geteuid() != 0:
        return "real kubelets need root"
    if not Path("/sys/fs/cgroup/memory").is_dir():
        return "real kubelets need a cgroup v1 host"
    missing = [name for name in ("apt-get", "unshare", "nsenter") if not shutil.which(name)]
    if missing:
        return f"real kubelets need {', '.join(missing)}"
    trial = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "true"]
    if subprocess.run(trial, capture_output=True).returncode:
        return "real kubelets need the right to create namespaces"
    return None


@functools.cache
def fetch():
    """`TESTBED_TOOLS`, or a folder in the user's cache; filled on first use."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("TESTBED_TOOLS") or cache / f"gpuctl/k8s-{KUBERNETES_VERSION}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".fetching").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        programs = ("etcd", "kube-apiserver", "kubelet", "kubectl")
        if not all((folder / "bin" / name).exists() for name in programs):
            # In a process of its own, so that its native threads end with the download.
            subprocess.run([sys.executable, __file__, str(folder)], check=True)
        if not why_no_kubelets():
            subprocess.run(["bash", CLUSTER_SH, "install-runtime", folder], check=True)
    return folder


async def _install_from_conda_forge(folder):
    import rattler

    parts = [f"kubernetes-{part} =={KUBERNETES_VERSION}" for part in ("server", "node", "client")]
    records = await rattler.solve(
        ["conda-forge"], [*parts, "etcd"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(_install_from_conda_forge(sys.argv[1]))
        os._exit(0)  # rattler's threads can crash the interpreter's own shutdown
    print(fetch())
