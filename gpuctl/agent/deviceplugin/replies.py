"""Between the device plugin API's reply and the edits that the rest of the agent knows."""

from gpuctl.agent.deviceplugin import deviceplugin_pb2 as pb
from gpuctl.agent.edits import Edits, Mount


def to_reply(edits: Edits) -> pb.Reply:
    return pb.Reply(
        envs=edits.env,
        mounts=[
            pb.Mount(container_path=m.container_path, host_path=m.host_path, read_only=m.read_only)
            for m in edits.mounts
        ],
        devices=[
            pb.DeviceSpec(container_path=path, host_path=host_path, permissions="rw")
            for path, host_path in edits.device_nodes.items()
        ],
        cdi_devices=[pb.CdiDevice(name=name) for name in edits.cdi_devices],
    )


def to_edits(reply: pb.Reply) -> Edits:
    return Edits(
        env=dict(reply.envs),
        mounts=tuple(Mount(m.container_path, m.host_path, m.read_only) for m in reply.mounts),
        device_nodes={each.container_path: each.host_path for each in reply.devices},
        cdi_devices=tuple(each.name for each in reply.cdi_devices),
    )
