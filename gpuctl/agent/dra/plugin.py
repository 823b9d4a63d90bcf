"""The two sockets of a DRA plugin. The kubelet dials both, and again after its own restart."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from gpuctl.agent import rpc
from gpuctl.agent.dra import dra_pb2 as pb
from gpuctl.agent.dra import health_pb2 as health
from gpuctl.agent.dra import registration_pb2 as registration
from gpuctl.config.agent import AgentSettings
from gpuctl.errors import InputError, RunError
from gpuctl.objects.resource_slices import DRIVER, device_name

log = logging.getLogger(__name__)

_SERVICE = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
_POLL_S = 1.0
_PATIENCE_S = 10.0
_HEALTH_SERVICE = "v1alpha1.DRAResourceHealth"
_REPEAT_HEALTH_S = 10.0  # after 30 s of silence, the kubelet takes it to be unknown


class Served(NamedTuple):
    """What one container gets."""

    cdi_device: str
    """It has all of the container's edits."""
    uuids: Sequence[str]
    """Those of its cards."""


class Handlers(Protocol):
    """What answers the kubelet's two calls for a claim. After an exception it asks again."""

    registered: bool
    """The plugin keeps it current."""

    async def prepare(self, namespace: str, name: str, uid: str) -> Mapping[str, Served]:
        """By request."""

    def faults(self) -> Mapping[str, str]:
        """By each card's UUID, what is wrong with it, if anything."""

    def unprepare(self, namespace: str, name: str) -> None:
        """The claim's pod has stopped for good."""


class DraPlugin:
    """Serves the sockets, and makes them anew if one is lost."""

    def __init__(self, settings: AgentSettings, handlers: Handlers) -> None:
        self.problem = ""
        """Why the kubelet has not taken the plugin, once it has had the time to."""
        self._node, self._handlers = settings.node_name, handlers
        self._endpoint = Path(settings.dra_plugin_folder, "dra.sock")
        self._registry = Path(settings.plugin_registry_folder, f"{DRIVER}-reg.sock")

    async def run(self) -> None:
        """Listen until cancelled, or until a socket is lost. Raises `RunError`."""
        drive: rpc.Methods = {
            "NodePrepareResources": (pb.Claims, self._prepare),
            "NodeUnprepareResources": (pb.Claims, self._unprepare),
        }
        register: rpc.Methods = {
            "GetInfo": (registration.InfoRequest, self._info),
            "NotifyRegistrationStatus": (registration.Status, self._notified),
        }
        report: rpc.Methods = {"NodeWatchResources": (health.WatchRequest, self._health)}
        try:
            self._endpoint.parent.mkdir(parents=True, exist_ok=True)
            async with contextlib.AsyncExitStack() as stack:
                # In this order: the kubelet may dial the first as soon as it sees the other.
                for listener in (
                    rpc.Listener(self._endpoint, _SERVICE, drive, {_HEALTH_SERVICE: report}),
                    rpc.Listener(self._registry, "pluginregistration.Registration", register),
                ):
                    await listener.start()
                    stack.push_async_callback(listener.stop)
                await self._until_lost()
        except (OSError, RunError) as error:
            self.problem = f"{error}; check kubeletDir and podResourcesDir"
            raise RunError(self.problem) from error
        finally:
            self._handlers.registered = False

    async def _until_lost(self) -> None:
        sockets, waited_s = self._sockets(), 0.0
        while self._sockets() == sockets:
            await asyncio.sleep(_POLL_S)
            waited_s = 0.0 if self._handlers.registered else waited_s + _POLL_S
            if waited_s > _PATIENCE_S:
                raise RunError(f"the kubelet has not registered {self._registry}")

    def _sockets(self) -> tuple[object, object]:
        return rpc.identity(self._endpoint), rpc.identity(self._registry)

    async def _info(self, _: object) -> registration.PluginInfo:
        return registration.PluginInfo(
            type="DRAPlugin",
            name=DRIVER,
            endpoint=str(self._endpoint),
            supported_versions=["v1.DRAPlugin"],
        )

    async def _notified(self, status: registration.Status) -> registration.StatusResponse:
        self._handlers.registered = status.plugin_registered
        if self._handlers.registered:
            self.problem = ""
            log.info("registered with the kubelet for DRA")
        else:
            self.problem = f"the kubelet refuses the DRA plugin: {status.error}"
            log.warning("not registered with the kubelet error=%s", status.error)
        return registration.StatusResponse()

    async def _prepare(self, request: pb.Claims) -> pb.PrepareResponse:
        answers = {}
        for claim in request.claims:
            try:
                served = await self._handlers.prepare(claim.namespace, claim.name, claim.uid)
            except (InputError, RunError, OSError) as error:
                answers[claim.uid] = pb.Prepared(error=f"gpuctl: {error}")
                continue
            # One entry for each card, as the kubelet looks its health up by that name.
            devices = [
                pb.Device(
                    request_names=[request],
                    pool_name=self._node,
                    device_name=device_name(uuid),
                    cdi_device_ids=[] if number else [each.cdi_device],
                )
                for request, each in served.items()
                for number, uuid in enumerate(dict.fromkeys(each.uuids))
            ]
            answers[claim.uid] = pb.Prepared(devices=devices)
        return pb.PrepareResponse(claims=answers)

    async def _health(self, _: object) -> AsyncIterator[health.Report]:
        told, silent_s = None, 0.0
        while True:
            if (faults := self._handlers.faults()) != told or silent_s >= _REPEAT_HEALTH_S:
                told, silent_s = faults, 0.0
                yield health.Report(devices=[self._health_of(*each) for each in faults.items()])
            await asyncio.sleep(_POLL_S)
            silent_s += _POLL_S

    def _health_of(self, uuid: str, fault: str) -> health.DeviceHealth:
        return health.DeviceHealth(
            device=health.DeviceName(pool_name=self._node, device_name=device_name(uuid)),
            health=health.UNHEALTHY if fault else health.HEALTHY,
            last_updated_time=int(time.time()),
            message=fault[:1024],
        )

    async def _unprepare(self, request: pb.Claims) -> pb.UnprepareResponse:
        for claim in request.claims:
            self._handlers.unprepare(claim.namespace, claim.name)
        return pb.UnprepareResponse(claims={each.uid: pb.Unprepared() for each in request.claims})
