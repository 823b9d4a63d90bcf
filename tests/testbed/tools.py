"""Fetching the cluster's programs. As a script, it prints the folder that holds them."""

import asyncio
import contextlib
import fcntl
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

USUAL_VERSION, OLDEST_VERSION = "1.34.3", "1.31.4"
KUBERNETES_VERSION = os.environ.get("TESTBED_KUBERNETES_VERSION") or USUAL_VERSION
HELM_VERSION, PROMETHEUS_VERSION = "4.2.0", "2.34.0"
LATER_GATES = (
    *("DRADeviceBindingConditions", "DRAExtendedResource", "DRAConsumableCapacity"),
    *("DRAPartitionableDevices", "ResourceHealthStatus"),
    *("NominatedNodeNameForExpectation", "ClearingNominatedNodeNameAfterBinding"),
)
"""Those of `USUAL_VERSION` that Kubernetes 1.36 turns on, and that bear on gpuctl."""
CLUSTER_SH = Path(__file__).with_name("cluster.sh")


def minor_of(version):
    return int(version.split(".")[1])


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
def fetch(version=KUBERNETES_VERSION):
    """The folder with that release of Kubernetes and the nodes' runtime, filled on first use."""
    folder = cache_folder(f"k8s-{version}")
    if version == KUBERNETES_VERSION:
        folder = Path(os.environ.get("TESTBED_TOOLS") or folder)
    parts = [f"kubernetes-{part} =={version}" for part in ("server", "node", "client")]
    with locked(folder):
        _provide(folder, ("etcd", "kube-apiserver", "kubelet", "kubectl"), [*parts, "etcd"])
        if why_no_kubelets():
            return folder
        if version != KUBERNETES_VERSION and not (folder / "images.tar").exists():
            # The runtime is the same for every release, and slow to download.
            shutil.rmtree(folder / "debian", ignore_errors=True)
            shutil.copytree(fetch() / "debian", folder / "debian", symlinks=True)
            shutil.copy(fetch() / "images.tar", folder)
        subprocess.run(["bash", CLUSTER_SH, "install-runtime", folder], check=True)
    return folder


@functools.cache
def helm():
    """The path of Helm, fetched on first use."""
    folder = cache_folder(f"helm-{HELM_VERSION}")
    with locked(folder):
        _provide(folder, ("helm",), [f"kubernetes-helm =={HELM_VERSION}"])
    return folder / "bin/helm"


@functools.cache
def prometheus():
    """The path of Prometheus, fetched on first use."""
    folder = cache_folder(f"prometheus-{PROMETHEUS_VERSION}")
    with locked(folder):
        _provide(folder, ("prometheus",), [f"prometheus =={PROMETHEUS_VERSION}"])
    return folder / "bin/prometheus"


@functools.cache
def promtool():
    """The path of promtool. conda-forge has none, so it is unpacked from Debian's package."""
    folder = cache_folder("promtool")
    with locked(folder):
        if not (program := folder / "usr/bin/promtool").exists():
            (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
            options = f"Dir::State::Lists={folder}/lists", f"Dir::Cache={folder}"
            apt = ["apt-get", "-qq", *(f"-o={each}" for each in options)]
            subprocess.run([*apt, "update"], check=False)  # one list of several may be missing
            for package in ("prometheus", "promtool"):  # Debian 13 has it apart
                subprocess.run([*apt, "download", package], cwd=folder, capture_output=True)
            for archive in folder.glob("*.deb"):
                subprocess.run(["dpkg-deb", "-x", archive, folder], check=True)
    return program


def cache_folder(name):
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuctl", name)


@contextlib.contextmanager
def locked(folder):
    """Keeps other test processes from filling the folder at the same time."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".fetching").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _provide(folder, programs, packages):
    if not all((folder / "bin" / name).exists() for name in programs):
        # In a process of its own, so that its native threads end with the download.
        subprocess.run([sys.executable, __file__, str(folder), *packages], check=True)


async def _install_from_conda_forge(folder, *packages):
    import rattler

    records = await rattler.solve(
        ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(_install_from_conda_forge(*sys.argv[1:]))
        os._exit(0)  # rattler's threads can crash the interpreter's own shutdown
    print(fetch())
