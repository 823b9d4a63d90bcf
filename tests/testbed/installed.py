"""gpuctl installed by its own manifests, as pods, from an image that holds the built executable."""

import hashlib
import io
import json
import os
import platform
import re
import subprocess
import sys
import tarfile
from pathlib import Path

from gpuctl.kube import paths
from tests.testbed import tools
from tests.testbed.waiting import eventually

ROOT = Path(__file__).resolve().parents[2]
IMAGE = "localhost/gpuctl:testbed"
NAMESPACE = "gpuctl-system"
# The executable's loader needs the first three, and the libraries inside it the rest.
_GLIBC = ("libc.so.6", "libdl.so.2", "libpthread.so.0", "libm.so.6", "librt.so.1", "libutil.so.1")


def executable():
    """Built once for each state of the source."""
    digest = hashlib.sha256()
    for path in sorted([*ROOT.glob("gpuctl/**/*"), *ROOT.glob("packaging/*.py")]):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(str(path.relative_to(ROOT)).encode() + path.read_bytes())
    built, mark = ROOT / "build/testbed/gpuctl", ROOT / "build/testbed/source.sha256"
    if not (built.exists() and mark.exists() and mark.read_text() == digest.hexdigest()):
        command = [sys.executable, ROOT / "packaging/executable.py", built.parent]
        quickly = os.environ | {"PYINSTALLER_ZLIB_COMPRESSION_LEVEL": "1"}
        subprocess.run(command, check=True, stdout=sys.stderr, env=quickly)
        mark.write_text(digest.hexdigest())
    return built


def write_image(archive):
    """The executable, the C library and, to spare a second image, kube-scheduler. No Python."""
    program = executable()
    needed = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True))
    folder = next(Path(path).parent for path in needed if path.endswith("libc.so.6"))
    files = {path: path for path in (*needed, *(str(folder / name) for name in _GLIBC))}
    files["/usr/local/bin/gpuctl"] = program
    files["/usr/local/bin/kube-scheduler"] = tools.fetch() / "bin/kube-scheduler"
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as tar:
        for inside, outside in files.items():
            tar.add(outside, inside)
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": ["PATH=/usr/local/bin"], "Entrypoint": ["gpuctl"], "User": "65532"},
        "rootfs": {
            "type": "layers",
            "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"],
        },
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    members = {
        "manifest.json": json.dumps(manifest).encode(),
        "config.json": json.dumps(config).encode(),
        "layer.tar": layer.getvalue(),
    }
    with tarfile.open(archive, "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def manifests(cluster, *flags):
    return cluster.gpuctl("manifests", "--image", IMAGE, "--scheduler-image", IMAGE, *flags).stdout


def install(cluster, *flags):
    """Returns once pods can be scheduled. The manifests are applied exactly as printed."""
    write_image(cluster.state / "gpuctl.tar")
    nodes = range(1, cluster.kubelets + 1)
    for node in nodes:
        cluster.sh(
            "exec",
            "--node",
            node,
            "ctr",
            "-n",
            "k8s.io",
            "images",
            "import",
            cluster.state / "gpuctl.tar",
        )
    cluster.kubectl("apply", "-f", "-", text=manifests(cluster, *flags))
    for node in nodes:
        cluster.gpuctl("node", "adopt", f"node-{node}")

    def serving():
        gpus = cluster.items("/apis/usage.gpuctl.io/v1alpha1/gpus")
        healthy = {gpu["spec"]["nodeName"] for gpu in gpus if gpu["status"]["health"] == "Healthy"}
        replicas = len(ready_pods(cluster, "scheduler"))
        return (len(healthy), replicas) == (cluster.kubelets, 2) and cluster.kubectl("get", "gpus")

    eventually(serving, "the installation", limit_s=240, every_s=1)


def ready_pods(cluster, component):
    found = cluster.items(
        f"{paths.pods(NAMESPACE)}?labelSelector=app.kubernetes.io/component={component}"
    )
    return [
        pod
        for pod in found
        if "deletionTimestamp" not in pod["metadata"]
        and any(
            c["type"] == "Ready" and c["status"] == "True"
            for c in pod["status"].get("conditions", ())
        )
    ]
