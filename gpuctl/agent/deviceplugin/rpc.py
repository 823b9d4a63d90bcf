"""gRPC to and from the kubelet and the container runtime. No other module imports it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf.message import Message

from gpuctl.agent.deviceplugin import deviceplugin_pb2 as pb
from gpuctl.agent.deviceplugin import podresources_pb2 as resources
from gpuctl.errors import RunError
from gpuctl.objects import names

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Message)

SOCKET = "gpuctl.sock"
# A restarted kubelet admits its pods within a second, and fails those whose plugin is missing.
_POLL_S = 0.05
_CALL_S = 10.0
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
        return _identity(self._folder / "kubelet.sock"), _identity(self._folder / SOCKET)

    async def _serve_one_kubelet(self) -> None:
        if self._sockets()[0] is None:
            raise RunError(f"{self._folder}/kubelet.sock does not exist; check --kubelet-dir")
        server = grpc.aio.server(handlers=[self._service()])
        try:
            (self._folder / SOCKET).unlink(missing_ok=True)
            server.add_insecure_port(f"unix:{self._folder / SOCKET}")
        except (OSError, RuntimeError) as error:
            raise RunError(f"cannot listen on {self._folder / SOCKET}: {error}") from error
        await server.start()
        sockets = self._sockets()
        try:
            request = pb.RegisterRequest(
                version="v1beta1", endpoint=SOCKET, resource_name=names.GPU, options=_OPTIONS
            )
            method = "/v1beta1.Registration/Register"
            await call(self._folder / "kubelet.sock", method, request, pb.Empty)
            log.info("registered with the kubelet")
            unheard_s = 0.0
            while self._sockets() == sockets and unheard_s < _CALL_S:
                await asyncio.sleep(_POLL_S)
                unheard_s = 0.0 if self.streams else unheard_s + _POLL_S
        finally:
            # An Allocate that is cut off fails its pod, so a clean stop lets it finish.
            await server.stop(grace=1.0 if self.streams and self._sockets() == sockets else None)

    def _service(self) -> Any:
        def unary(answer: Callable[[Any, Any], Awaitable[Message]], kind: type[Message]) -> Any:
            return grpc.unary_unary_rpc_method_handler(answer, kind.FromString, _serialize)

        return grpc.method_handlers_generic_handler(
            "v1beta1.DevicePlugin",
            {
                "GetDevicePluginOptions": unary(self._options, pb.Empty),
                "Allocate": unary(self._allocate, pb.AllocateRequest),
                "PreStartContainer": unary(self._pre_start, pb.DeviceIds),
                "ListAndWatch": grpc.unary_stream_rpc_method_handler(
                    self._list_and_watch, pb.Empty.FromString, _serialize
                ),
            },
        )

    async def _options(self, *_: object) -> Message:
        return _OPTIONS

    async def _list_and_watch(self, *_: object) -> AsyncIterator[Message]:
        self.streams += 1
        try:
            while True:
                changed = self._changed
                yield self._devices
                await changed.wait()
        finally:
            self.streams -= 1

    async def _allocate(self, request: pb.AllocateRequest, _: object) -> Message:
        replies = [await self._handlers.allocate(len(each.ids)) for each in request.containers]
        return pb.AllocateResponse(containers=replies)

    async def _pre_start(self, request: pb.DeviceIds, context: Any) -> Message:
        try:
            await self._handlers.check_start(frozenset(request.ids))
        except RunError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpuctl: {error}")
        return pb.Empty()


async def pod_resources(folder: Path) -> tuple[resources.Allocatable, resources.PodList]:
    """What every device plugin offers, and what containers hold."""
    socket, service = folder / "kubelet.sock", "/v1.PodResourcesLister"
    if _identity(socket) is None:
        raise RunError(
            f"{socket} does not exist; if the kubelet has a --root-dir, "
            "set podResourcesDir to ROOT/pod-resources"
        )
    query = resources.Query()
    return (
        await call(socket, f"{service}/GetAllocatableResources", query, resources.Allocatable),
        await call(socket, f"{service}/List", query, resources.PodList),
    )


async def call(
    socket: Path, method: str, request: Message, kind: type[M], timeout_s: float = _CALL_S
) -> M:
    """One call on a Unix socket. Raises `RunError`."""
    # A shared pool would remember the old kubelet's refusal, and back off for a second.
    options = [
        ("grpc.default_authority", "localhost"),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_receive_message_length", -1),
    ]
    try:
        async with grpc.aio.insecure_channel(f"unix:{socket}", options) as channel:
            send = channel.unary_unary(method, _serialize, kind.FromString)
            return await send(request, timeout=timeout_s)
    except grpc.aio.AioRpcError as error:
        raise RunError(f"{method} on {socket} failed: {error.details()}") from error


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


def _identity(path: Path) -> object:
    """Inode numbers are reused at once, so the time counts too."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None
