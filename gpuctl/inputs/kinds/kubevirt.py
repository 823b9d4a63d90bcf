"""KubeVirt's virtual machines, as the launcher pods that run them.

https://github.com/kubevirt/kubevirt/blob/main/pkg/virt-controller/services/renderresources.go
"""

import math
from collections import Counter
from collections.abc import Iterator

from gpuctl.errors import InputError
from gpuctl.inputs.kinds.base import Field, Replicas, Workload
from gpuctl.objects import quantity
from gpuctl.objects.quantity import MIB

NAME = "vm.kubevirt.io/name"
_CPUS_PER_CORE = 10  # the default cpuAllocationRatio
_LAUNCHER_BYTES, _VCPU_BYTES, _VFIO_BYTES = 256 * MIB, 8 * MIB, 1024 * MIB
_COPIED = (
    *("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints"),
    *("priorityClassName", "resourceClaims"),
)


def machine(workload: Workload) -> Iterator[Replicas]:
    spec = workload.spec
    if spec["running"].value is False or spec["runStrategy"].text() in ("Halted", "Manual"):
        workload.idle = "is stopped"
    name = spec["instancetype"]["name"].text()
    kind = spec["instancetype"]["kind"].text().lower()
    scope = "" if kind == "virtualmachineinstancetype" else "Cluster"
    size = workload.look_up(f"VirtualMachine{scope}Instancetype", name)["spec"]
    if name and not size:
        workload.lacks(f"VirtualMachine{scope}Instancetype", name)
    labels = spec["template"]["metadata"]["labels"].labels()
    yield _launcher(workload.name, labels, spec["template"]["spec"], size)


def instance(workload: Workload) -> Iterator[Replicas]:
    if not workload.finished:
        yield _launcher(workload.name, workload.metadata.labels, workload.spec, Field(None, ""))


def _launcher(name: str, labels: dict[str, str], spec: Field, size: Field) -> Replicas:
    """A machine's pod.

    `size` is the spec of an instance type. The overhead in memory is an estimate.
    """
    domain = spec["domain"]
    devices = Counter(
        device["deviceName"].text()
        for source in (domain["devices"], size)
        for key in ("gpus", "hostDevices")
        for device in source[key].elements()
        if device["deviceName"]
    )
    cpu, written = domain["cpu"], domain["resources"]["requests"]
    vcpus = size["cpu"]["guest"].number(
        math.prod(max(cpu[key].number(1), 1) for key in ("cores", "sockets", "threads"))
    )
    dedicated = cpu["dedicatedCpuPlacement"] or size["cpu"]["dedicatedCPUPlacement"]
    memory = written["memory"] or domain["memory"]["guest"] or size["memory"]["guest"]
    try:
        guest_bytes = quantity.rounded_up(str(memory.value or 0))
    except InputError as error:
        raise InputError(f"{memory.path}: {error}") from error
    overhead_bytes = _LAUNCHER_BYTES + vcpus * _VCPU_BYTES
    if devices:
        overhead_bytes += _VFIO_BYTES
    requests = {
        "cpu": written["cpu"].value or f"{vcpus * 1000 // (1 if dedicated else _CPUS_PER_CORE)}m",
        "memory": guest_bytes + guest_bytes // 512 + overhead_bytes,  # with its page tables
    }
    compute = {"name": "compute", "resources": {"requests": requests, "limits": dict(devices)}}
    pod_spec = {key: spec[key].value for key in _COPIED} | {"containers": [compute]}
    template = {"metadata": {"labels": labels}, "spec": pod_spec}
    return Replicas(
        f"virt-launcher-{name}", 1, template, {"kubevirt.io": "virt-launcher", NAME: name}
    )
