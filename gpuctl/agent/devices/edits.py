"""Telling the container runtime which devices a container gets."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from gpuctl.agent.deviceplugin import deviceplugin_pb2 as pb
from gpuctl.agent.devices import cdi
from gpuctl.agent.gpu.base import DeviceNode, Instance
from gpuctl.config.agent import AgentSettings
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import FULL_COMPUTE, Card
from gpuctl.objects import variables

_MOUNT_FOLDER = "/var/run/nvidia-container-devices"
_HINTS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


class Device(Struct, frozen=True):
    """A card, or a finished slice of one."""

    card: Card
    nodes: list[DeviceNode]
    instance: Instance | None = None

    @property
    def uuid(self) -> str:
        return self.instance.compute[0].uuid if self.instance else self.card.uuid

    @property
    def cdi_name(self) -> str:
        return cdi.device_name(self.card.uuid, self.instance.place if self.instance else None)


class Delivery:
    def __init__(self, settings: AgentSettings) -> None:
        self._route, self._hints = settings.delivery, settings.framework_hints
        self.specs = cdi.Specs([Path(folder) for folder in settings.cdi_dirs])

    def reply(self, grants: Sequence[Grant], devices: Sequence[Device]) -> pb.Reply:
        memory_mib = min(grant.memory_mib for grant in grants)
        reply = pb.Reply(envs={variables.MEMORY: str(memory_mib)})
        if all(grant.mig is None and grant.compute < FULL_COMPUTE for grant in grants):
            reply.envs.update(_HINTS if self._hints else {})
            if all(device.card.enforcement == "cgroup" for device in devices):
                # The container toolkit applies these before the workload starts. It takes one
                # figure for all cards; the agent then lowers each card's to its own.
                reply.envs["NVIDIA_GPU_MEMORY_LIMIT"] = str(max(g.memory_mib for g in grants))
                reply.envs["NVIDIA_GPU_MEMORY_REQUEST"] = "0"

        uuids = list(dict.fromkeys(device.uuid for device in devices))
        if self._route == "cdi":
            reply.envs[variables.DEVICES] = variables.NO_DEVICES
            reply.cdi_devices.extend(pb.CdiDevice(name=name) for name in self._write_cdi(devices))
            return reply
        if self._route == "volume-mounts":
            reply.envs[variables.DEVICES] = _MOUNT_FOLDER
            for uuid in uuids:
                reply.mounts.add(container_path=f"{_MOUNT_FOLDER}/{uuid}", host_path="/dev/null")
        else:
            reply.envs[variables.DEVICES] = ",".join(uuids)
        # Unless the kubelet knows the device nodes, a cgroup update can revoke them.
        for path, host_path in _host_nodes(devices).items():
            reply.devices.add(container_path=path, host_path=host_path, permissions="rw")
        return reply

    def revive(self, cached: pb.Reply, promised: Sequence[str], devices: Sequence[Device]) -> bool:
        """Whether an earlier reply, which named the `promised` UUIDs, leads to these devices."""
        if cached.cdi_devices:
            return [each.name for each in cached.cdi_devices] == self._write_cdi(devices)
        paths = {node.path for device in devices for node in device.nodes}
        return list(promised) == [device.uuid for device in devices] and paths.issuperset(
            each.container_path for each in cached.devices
        )

    def _write_cdi(self, devices: Sequence[Device]) -> list[str]:
        return [self.specs.write(d.cdi_name, d.card.uuid, d.nodes) for d in devices]


def _host_nodes(devices: Sequence[Device]) -> dict[str, str]:
    return {n.path: n.host_path for device in devices for n in device.nodes if n.host_path}
