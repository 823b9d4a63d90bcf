"""Images for the limit library: one laid out as HAMi's, and a tenant with a stand-in for CUDA."""

from tests.agent.rigs import NvmlRig
from tests.gpu import doubles
from tests.testbed import installed

HAMI_IMAGE, CUDA_IMAGE = "localhost/hami:testbed", "localhost/cuda:testbed"


def import_images(cluster):
    shell = installed.busybox(cluster)
    files = {"/bin/sh": shell, "/k8s-vgpu/lib/nvidia/libvgpu.so.v2.10.0": doubles.limit_library()}
    links = dict.fromkeys(("/bin/cp", "/bin/mv", "/bin/sleep"), "sh")
    installed.import_image(cluster, [HAMI_IMAGE], files, links)

    (folder := cluster.state / "stand-in").mkdir()
    rig = NvmlRig(folder, "4xt4")
    rig.poke(0, "count", 1)
    (state := rig.state).chmod(0o666)
    files = installed.libraries_of("/bin/true") | {
        "/driver/libcuda.so.1": doubles.cuda_library(),
        "/driver/libnvidia-ml.so.1": doubles.cuda_library().with_name("libnvidia-ml.so.1"),
        "/allocate": doubles.allocating_program(),
        "/nvml-state": state,
    }
    installed.import_image(cluster, [CUDA_IMAGE], files)


def allocating(name, *mibs, annotations=None):
    """A pod with a share of 4Gi, which tries these allocations as a user other than root."""
    env = {"LD_LIBRARY_PATH": "/driver", "NVML_DOUBLE_STATE": "/nvml-state"}
    return installed.plain(
        name,
        {"gpuctl.io/memory": "4Gi"},
        annotations=annotations,
        image=CUDA_IMAGE,
        command=["/allocate", *map(str, mibs)],
        env=[{"name": key, "value": value} for key, value in env.items()],
    )
