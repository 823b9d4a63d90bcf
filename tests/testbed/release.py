"""The last release, to upgrade from: its frozen manifests, which run today's programs.

To run its own programs and chart, set `TESTBED_RELEASE` to a checkout of it in which
``python packaging/executable.py --unpacked`` has been run.
"""

import json
import os
import shutil
from pathlib import Path

import yaml

from gpuctl.kube import paths
from tests.testbed import installed
from tests.testbed.installed import NAMESPACE, RELEASED_IMAGE, SCHEDULER_IMAGE

MANIFESTS = installed.ROOT / "tests/install/released-manifests.yaml"
CHECKOUT = Path(folder) if (folder := os.environ.get("TESTBED_RELEASE")) else None


def import_images(cluster):
    installed.import_images(cluster)
    if CHECKOUT:
        installed.import_gpuctl(cluster, CHECKOUT / "dist/unpacked/gpuctl", RELEASED_IMAGE)


def install_chart(cluster):
    """The release's own tests show that its chart gives the objects of its manifests."""
    chart, flags = cluster.state / "released-chart", []
    if CHECKOUT:
        shutil.copytree(CHECKOUT / "packaging/chart", chart)
        repository, tag = RELEASED_IMAGE.split(":")
        values = f"image.repository={repository},image.tag={tag},schedulerImage={SCHEDULER_IMAGE}"
        flags = ["--set", f"{values},settings.emulate=4xt4,replicas=1"]
    else:
        (chart / "templates").mkdir(parents=True)
        (chart / "Chart.yaml").write_text("{apiVersion: v2, name: gpuctl, version: 0.1.0}")
        (chart / "templates/all.yaml").write_text('{{ .Files.Get "all.yaml" }}')
        _, *objects = yaml.load_all(MANIFESTS.read_text(), yaml.CSafeLoader)  # but the Namespace
        (chart / "all.yaml").write_text(yaml.safe_dump_all(objects))
    cluster.helm("install", "gpuctl", chart, "--namespace", NAMESPACE, "--create-namespace", *flags)


def cordon(cluster, node, index, reason):
    """As its `gpuctl cordon NODE --gpu INDEX` does."""
    if CHECKOUT:
        flags = f"{node} --gpu {index} --reason '{reason}'"
        cluster.shell(f"{CHECKOUT}/dist/unpacked/gpuctl/gpuctl cordon {flags}")
        return
    uuid = cluster.get(paths.gpunodes(node))["status"]["devices"][index]["uuid"]
    annotations = {"gpuctl.io/cordon-reasons": json.dumps({uuid: reason})}
    patch = {"metadata": {"annotations": annotations}, "spec": {"disabledDevices": [uuid]}}
    cluster.patch(paths.gpunodes(node), patch)
