"""gpuctl installed by its own manifests, as pods, from an image that holds the built executable."""

import hashlib
import io
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

from gpuctl.kube import paths
from tests.testbed import specs, tools
from tests.testbed.cluster import GPUCTL
from tests.testbed.waiting import eventually

ROOT = Path(__file__).resolve().parents[2]
IMAGE = "localhost/gpuctl:testbed"
RELEASED_IMAGE, SCHEDULER_IMAGE = "localhost/gpuctl:release", "localhost/kube-scheduler:testbed"
"""The names in tests/install/released-manifests.yaml."""
NAMESPACE = "gpuctl-system"
# The executable's loader needs the first three, and the libraries inside it the rest.
_GLIBC = ("libc.so.6", "libdl.so.2", "libpthread.so.0", "libm.so.6", "librt.so.1", "libutil.so.1")


def executable():
    """The one-file executable, built with its unpacked form once for each state of the source."""
    digest = hashlib.sha256()
    for path in sorted([*ROOT.glob("gpuctl/**/*"), ROOT / "packaging/executable.py"]):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(str(path.relative_to(ROOT)).encode() + path.read_bytes())
    built, mark = ROOT / "build/testbed/gpuctl", ROOT / "build/testbed/source.sha256"
    with tools.locked(built.parent):
        if not (built.exists() and mark.exists() and mark.read_text() == digest.hexdigest()):
            command = [sys.executable, ROOT / "packaging/executable.py", "--unpacked", built.parent]
            quickly = os.environ | {"PYINSTALLER_ZLIB_COMPRESSION_LEVEL": "1"}
            subprocess.run(command, check=True, stdout=sys.stderr, env=quickly)
            mark.write_text(digest.hexdigest())
    return built


def libraries_of(program):
    """The host's libraries that a program loads, by their paths inside an image."""
    # kube-scheduler is static, or names a loader that `ldd` lists only for another program.
    listed = subprocess.run(["ldd", program, "/bin/true"], capture_output=True, text=True).stdout
    needed = re.findall(r"(/\S+) \(0x", listed)
    folder = next(Path(path).parent for path in needed if path.endswith("libc.so.6"))
    needed += [f"{folder}/{name}" for name in _GLIBC]
    return {path: Path(path).resolve() for path in needed}


def import_image(cluster, tags, files, links=None):
    """Put an image on every node. `files` are the host's, and `links` symbolic, by inner path."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for inside, outside in files.items():
            tar.add(outside, inside)
        for inside, target in (links or {}).items():
            link = tarfile.TarInfo(inside.lstrip("/"))
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": ["PATH=/usr/local/bin:/bin"], "Entrypoint": ["gpuctl"], "User": "65532"},
        "rootfs": {
            "type": "layers",
            "diff_ids": [f"sha256:{hashlib.sha256(layer.getbuffer()).hexdigest()}"],
        },
    }
    manifest = [{"Config": "config.json", "RepoTags": tags, "Layers": ["layer.tar"]}]
    members = {
        "manifest.json": json.dumps(manifest).encode(),
        "config.json": json.dumps(config).encode(),
        "layer.tar": layer.getvalue(),
    }
    with tarfile.open(archive := cluster.state / "image.tar", "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    cluster.import_archive(archive)
    archive.unlink()


def import_scheduler(cluster, version, *tags):
    """That release's kube-scheduler, under the name that Kubernetes' registry gives it."""
    program = tools.fetch(version) / "bin/kube-scheduler"
    files = libraries_of(program) | {"/usr/local/bin/kube-scheduler": program}
    import_image(cluster, [f"registry.k8s.io/kube-scheduler:v{version}", *tags], files)


def busybox(cluster):
    return next(cluster.tools.glob("debian/**/bin/busybox"))


def import_gpuctl(cluster, folder, *tags):
    """An unpacked executable, as the Containerfile lays it out: with a shell and no Python."""
    files = libraries_of(folder / "gpuctl") | {"/opt/gpuctl": folder, "/bin/sh": busybox(cluster)}
    import_image(cluster, tags, files, {"/usr/local/bin/gpuctl": "/opt/gpuctl/gpuctl"})


def import_images(cluster):
    import_gpuctl(cluster, executable().parent / "unpacked/gpuctl", IMAGE, RELEASED_IMAGE)
    import_scheduler(cluster, cluster.version, SCHEDULER_IMAGE)


def manifests(cluster, *flags):
    return cluster.gpuctl("manifests", "--image", IMAGE, *flags).stdout


def install(cluster, *flags):
    """Install gpuctl and adopt every node. Returns once pods can be scheduled."""
    import_images(cluster)
    follow_the_readme(cluster, *flags)


def follow_the_readme(cluster, *flags):
    """Run the README's commands as they are written, with `flags` for `gpuctl manifests`."""
    readme = (ROOT / "README.rst").read_text()
    apply, adopt = re.search(r"(?m)^ +gpuctl (manifests .*)\n +gpuctl (node .*)", readme).groups()
    gpuctl, image = shlex.join(GPUCTL), shlex.join([IMAGE, *map(str, flags)])
    cluster.shell(f"{gpuctl} {re.sub(r'REGISTRY/[^ ]+', image, apply)}")
    for node in range(1, cluster.kubelets + 1):
        cluster.shell(f"{gpuctl} {adopt.replace('NODE', f'node-{node}')}")
    rolled_out(cluster)

    def serving():
        gpus = cluster.items("/apis/usage.gpuctl.io/v1alpha1/gpus")
        healthy = {gpu["spec"]["nodeName"] for gpu in gpus if gpu["status"]["health"] == "Healthy"}
        return len(healthy) == cluster.kubelets and cluster.kubectl("get", "gpus")

    eventually(serving, "the installation", limit_s=240, every_s=1)


def rolled_out(cluster):
    cluster.kubectl("-n", NAMESPACE, "rollout", "status", "deployment,daemonset", "--timeout=240s")


def helm(cluster, verb, *flags):
    """Install or upgrade the chart, on emulated cards."""
    repository, tag = IMAGE.split(":")
    values = f"image.repository={repository},image.tag={tag},settings.emulate=4xt4"
    chart = ROOT / "packaging/chart"
    cluster.helm(verb, "gpuctl", chart, "--namespace", NAMESPACE, "--set", values, *flags)


def plain(name, limits=None, namespace="default", annotations=None, **fields):
    """A pod as its author wrote it, with no thought of gpuctl's scheduler."""
    made = specs.container(gpu=None, **fields) | {"resources": {"limits": limits or {}}}
    spec = specs.pod(name, made, namespace=namespace, annotations=annotations)
    del spec["spec"]["schedulerName"]
    return spec


def served(cluster, name, namespace="default"):
    """The memory and compute on each card, once the container has printed what its record says."""
    devices = cluster.record(name, namespace)["containers"]["main"]
    uuids = ",".join(device["uuid"] for device in devices)
    assert cluster.output(name, namespace=namespace) == f"{uuids}/{devices[0]['memoryMiB']}"
    return [(device["memoryMiB"], device["compute"]) for device in devices]


def run_the_readmes_pod(cluster, name):
    eventually(lambda: cluster.create_pod(plain(name, {"gpuctl.io/memory": "4Gi"})))
    assert served(cluster, name) == [(4096, 0)]


def leftovers(cluster):
    """The kinds, objects and node labels that have gpuctl in their names."""
    kinds = cluster.kubectl("api-resources", "--verbs=list", "-o", "name").stdout.split()
    kinds = [kind for kind in kinds if not kind.startswith(("events", "componentstatuses"))]
    objects = cluster.kubectl("get", ",".join(kinds), "-A", "-o", "name").stdout.split()
    labels = [key for node in cluster.items(paths.nodes()) for key in node["metadata"]["labels"]]
    return [name for name in (*kinds, *objects, *labels) if "gpuctl" in name]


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
