"""The device plugin's socket, and the kubelet's PodResources service."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Protocol

from gpuctl.agent import rpc
from gpuctl.agent.deviceplugin import deviceplugin_pb2 as pb
from gpuctl.agent.deviceplugin import podresources_pb2 as resources
from gpuctl.errors import RunError
from gpuctl.objects import names

log = logging.getLogger(__name__)

SOCKET = "gpuctl.sock"
# A restarted kubelet admits its pods within a second, and fails those whose plugin is missing.
_POLL_S = 0.05
_OPTIONS = pb.Options(pre_start_required=True)


class Handlers(Protocol):
    """What answers the kubelet's two calls for a container."""

    async def allocate(self, count: int) -> pb.Reply:
        """The reply for the container being admitted. It must not raise: that can kill pods."""

    async def check_start(self, ids: frozenset[str]) -> None:
        """Raises `RunError` to keep the container from starting."""


class DevicePlugin:
    """Serves the plugin's socket, and registers again whenever the kubelet is replaced.

    See https://kubernetes.io/docs/concepts/extend-kubernetes/compute-storage-net/device-plugins/.
    """

    def __init__(self, kubelet_dir: Path, handlers: Handlers) -> None:
        self.streams = 0
        """Above 0 while the kubelet listens to us."""
        self._folder, self._handlers = kubelet_dir / "device-plugins", handlers
        self._devices = pb.DeviceList()
        self._changed = asyncio.Event()

    def advertise(self, ids: Sequence[str], *, healthy: bool) -> None:
        """Set the slots that the kubelet is told of."""
        health = "Healthy" if healthy else "Unhealthy"
        devices = pb.DeviceList(devices=[pb.Device(id=each, health=health) for each in ids])
        if devices != self._devices:
            self._devices = devices
            self._changed.set()
            self._changed = asyncio.Event()

    async def run(self) -> None:
        """Stay registered, for ever."""
        complaint = ""
        while True:
            try:
                await self._serve_one_kubelet()
                complaint = ""
            except RunError as error:
                if str(error) != complaint:
                    log.warning("not registered with the kubelet error=%s", error)
                complaint = str(error)
                await asyncio.sleep(_POLL_S)

    def _sockets(self) -> tuple[object, object]:
        return rpc.identity(self._folder / "kubelet.sock"), rpc.identity(self._folder / SOCKET)

    async def _serve_one_kubelet(self) -> None:
        if self._sockets()[0] is None:
            raise RunError(f"{self._folder}/kubelet.sock does not exist; check --kubelet-dir")
        methods: rpc.Methods = {
            "GetDevicePluginOptions": (pb.Empty, self._options),
            "ListAndWatch": (pb.Empty, self._list_and_watch),
            "Allocate": (pb.AllocateRequest, self._allocate),
            "PreStartContainer": (pb.DeviceIds, self._pre_start),
        }
        listener = rpc.Listener(self._folder / SOCKET, "v1beta1.DevicePlugin", methods)
        await listener.start()
        sockets = self._sockets()
        try:
            request = pb.RegisterRequest(
                version="v1beta1", endpoint=SOCKET, resource_name=names.GPU, options=_OPTIONS
            )
            method = "/v1beta1.Registration/Register"
            await rpc.call(self._folder / "kubelet.sock", method, request, pb.Empty)
            log.info("registered with the kubelet")
            unheard_s = 0.0
            while self._sockets() == sockets and unheard_s < rpc.CALL_S:
                await asyncio.sleep(_POLL_S)
                unheard_s = 0.0 if self.streams else unheard_s + _POLL_S
        finally:
            # An Allocate that is cut off fails its pod, so a clean stop lets it finish.
            await listener.stop(1.0 if self.streams and self._sockets() == sockets else None)

    async def _options(self, _: object) -> pb.Options:
        return _OPTIONS

    async def _list_and_watch(self, _: object) -> AsyncIterator[pb.DeviceList]:
        self.streams += 1
        try:
            while True:
                changed = self._changed
                yield self._devices
                await changed.wait()
        finally:
            self.streams -= 1

    async def _allocate(self, request: pb.AllocateRequest) -> pb.AllocateResponse:
        replies = [await self._handlers.allocate(len(each.ids)) for each in request.containers]
        return pb.AllocateResponse(containers=replies)

    async def _pre_start(self, request: pb.DeviceIds) -> pb.Empty:
        await self._handlers.check_start(frozenset(request.ids))
        return pb.Empty()


async def pod_resources(folder: Path) -> tuple[resources.Allocatable, resources.PodList]:
    """What every device plugin offers, and what containers hold."""
    socket, service = folder / "kubelet.sock", "/v1.PodResourcesLister"
    if rpc.identity(socket) is None:
        raise RunError(
            f"{socket} does not exist; if the kubelet has a --root-dir, "
            "set podResourcesDir to ROOT/pod-resources"
        )
    query = resources.Query()
    return (
        await rpc.call(socket, f"{service}/GetAllocatableResources", query, resources.Allocatable),
        await rpc.call(socket, f"{service}/List", query, resources.PodList),
    )
