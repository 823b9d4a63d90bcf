"""Bringing the driver and the cards into a container, by the route that works on this node."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from msgspec import Struct

from gpuctl.agent.devices import cdi
from gpuctl.agent.devices.driver_files import find_driver, toolkit_mounted_nvml
from gpuctl.agent.devices.host import Host
from gpuctl.agent.devices.routes import (
    CDI,
    DRIVER_FOLDER,
    VARIABLE,
    VOLUME_MOUNTS,
    Choice,
    Facts,
    Runtime,
    choose,
)
from gpuctl.agent.devices.toolkit import NvidiaSpec, NvidiaSpecs, read_config
from gpuctl.agent.edits import Edits, Mount
from gpuctl.agent.enforcement.cgroup_memory import LIMIT_VARIABLE, REQUEST_VARIABLE
from gpuctl.agent.enforcement.library_contract import is_preloaded
from gpuctl.agent.gpu.base import UVM_NODES, DeviceNode, Instance
from gpuctl.config.agent import AgentSettings
from gpuctl.core.model.inventory import Card, MigSlice
from gpuctl.errors import RunError
from gpuctl.objects import variables
from gpuctl.objects.meta import Json
from gpuctl.objects.resource_claims import DRA

log = logging.getLogger(__name__)

AskRuntime = Callable[[Host, str], Awaitable[Runtime | None]]
"""Given the host and the setting `runtimeSocket`. None if no runtime answers."""

_MOUNT_FOLDER = "/var/run/nvidia-container-devices"
_NO_EDITS = Edits()


class Device(Struct, frozen=True):
    """A card, or a finished slice of one."""

    card: Card
    nodes: list[DeviceNode]
    instance: Instance | None = None

    @property
    def uuid(self) -> str:
        return self.instance.compute[0].uuid if self.instance else self.card.uuid


def route_of(edits: Edits) -> str:
    """The route by which a container was served, which outlasts a change of the node's."""
    if edits.cdi_devices:
        return CDI
    by_value = {_MOUNT_FOLDER: VOLUME_MOUNTS, variables.NO_DEVICES: DRIVER_FOLDER}
    return by_value.get(edits.env.get(variables.DEVICES, ""), VARIABLE)


class Delivery:
    """Looks at the node, chooses the route, and turns devices into the edits that it needs."""

    def __init__(
        self,
        settings: AgentSettings,
        ask_runtime: AskRuntime,
        presumed_runtime: Callable[[], Runtime | None] = lambda: None,
    ) -> None:
        self.choice: Choice | None = None
        """The outcome of the last `refresh`."""
        self._settings, self._host = settings, Host(Path(settings.host_root))
        self._ask_runtime, self._presumed_runtime = ask_runtime, presumed_runtime
        self._runtime: Runtime | None = None
        self._nvidia_specs = NvidiaSpecs(self._host, settings.cdi_dirs)
        self._spec_file = cdi.SpecFile(Path(settings.cdi_dirs[-1]))
        self._got_driver = toolkit_mounted_nvml()

    async def refresh(self, *, ask_again: bool = True) -> Choice:
        """Choose anew, since a driver or a spec may arrive after the agent. It changes nothing."""
        settings, host, spec = self._settings, self._host, self._spec()
        matters = spec or not settings.emulate or settings.hand_off == DRA
        if matters and (ask_again or self._runtime is None):
            # A runtime that is restarting is taken to be as it was.
            self._runtime = await self._ask_runtime(host, settings.runtime_socket) or self._runtime
        runtime = self._runtime or self._presumed_runtime()
        written, driver = settings.cdi_dirs[-1], find_driver(host, settings.driver_root)
        read = runtime.cdi_dirs if runtime and runtime.cdi_dirs is not None else (written,)
        facts = Facts(
            runtime=runtime,
            spec=spec.path if spec else "",
            spec_lacks=(spec and spec.missing_file(host)) or "",
            unread_cdi_dir="" if host.resolve(written) in map(host.resolve, read) else written,
            driver_root=driver.root if driver else "",
            toolkit=read_config(host, runtime.nvidia_handlers.values() if runtime else ()),
            agent_got_driver=self._got_driver,
            in_pod=settings.host_root != "/",
            host_forbidden=host.is_forbidden(),
            emulated=bool(settings.emulate),
            wsl=not settings.emulate and host.exists("/dev/dxg"),
        )
        self.choice = choose(settings.delivery, facts)
        return self.choice

    def edits(self, route: str, devices: Sequence[Device], limits: Edits = _NO_EDITS) -> Edits:
        """What the route adds to `limits`, which are the enforcers' edits.

        Raises `RunError` if the route lacks something just now.
        """
        try:
            return self._edits(route, devices, limits)
        except OSError as error:
            raise RunError(f"cannot deliver by {route}: {error}") from error

    def forget_slice(self, card_uuid: str, place: MigSlice) -> None:
        self._spec_file.remove(cdi.device_name(card_uuid, place))

    def _edits(self, route: str, devices: Sequence[Device], limits: Edits) -> Edits:
        no_request = {variables.DEVICES: variables.NO_DEVICES}
        if route in (CDI, DRIVER_FOLDER) and not all(device.nodes for device in devices):
            raise RunError("the card has no device node of its own; set delivery: variable")
        if route == CDI:
            return Edits(env=no_request, cdi_devices=self._write_spec(devices, limits))
        driver = find_driver(self._host, self._settings.driver_root)
        # Unless the kubelet knows the device nodes, a cgroup update can revoke them:
        # https://github.com/NVIDIA/nvidia-container-toolkit/issues/48.
        nodes = self._host_nodes(route, devices, driver.root if driver else "/")
        if route == DRIVER_FOLDER:
            if driver is None and not self._settings.emulate:
                raise RunError("no folder with the driver's libraries was found; set driverRoot")
            mounts = driver.mounts(self._host) if driver else ()
            return Edits(env=no_request, mounts=mounts, device_nodes=nodes)
        uuids = list(dict.fromkeys(device.uuid for device in devices))
        mounts = driver.spare_mounts(self._host) if driver and is_preloaded(limits) else ()
        if route == VOLUME_MOUNTS:
            mounts += tuple(Mount(f"{_MOUNT_FOLDER}/{uuid}", "/dev/null") for uuid in uuids)
            return Edits(env={variables.DEVICES: _MOUNT_FOLDER}, mounts=mounts, device_nodes=nodes)
        return Edits(env={variables.DEVICES: ",".join(uuids)}, mounts=mounts, device_nodes=nodes)

    def _spec(self) -> NvidiaSpec | None:
        specs = self._nvidia_specs.read()
        whole = (spec for spec in specs if not spec.missing_file(self._host))
        return next(whole, specs[0] if specs else None)

    def _write_spec(self, devices: Sequence[Device], limits: Edits) -> tuple[str, ...]:
        spec, entries = self._spec(), {}
        if spec is None and not self._settings.emulate:
            raise RunError("NVIDIA's CDI spec is gone, so the container would have no driver")
        for device in devices:
            card, place = device.card, device.instance.place if device.instance else None
            copied: Json = {}
            hooks: list[Json] = []
            if spec and place is None:
                copied = spec.card_edits(card.uuid, (node.path for node in device.nodes))
                hooks = spec.limit_hook(card.uuid, copied) if card.enforcement == "cgroup" else []
            entries[cdi.device_name(card.uuid, place)] = cdi.device_edits(
                device.nodes, copied, hooks
            )
        # The hook reads its figures from the container's variables. A pod's `envFrom` overrides
        # those of the device plugin, and not those of CDI.
        if limit_mib := limits.env.get(LIMIT_VARIABLE):
            figures = [f"{LIMIT_VARIABLE}={limit_mib}", f"{REQUEST_VARIABLE}=0"]
            entries[f"limit-{limit_mib}"] = {"env": figures}
        return self._spec_file.add(entries, spec)

    def _host_nodes(
        self, route: str, devices: Sequence[Device], driver_root: str
    ) -> dict[str, str]:
        """Where the host has each node. The Operator's driver container has a ``/dev`` of its own.

        Nothing else makes the nodes of a slice that was made from a container, and the toolkit
        passes on only those that it finds:
        https://github.com/kubernetes-sigs/dra-driver-nvidia-gpu/issues/787.
        """
        prefix = driver_root.rstrip("/") if self._host.exists(f"{driver_root}/dev") else ""
        found = {}
        for node in (node for device in devices for node in device.nodes):
            path, is_slice = prefix + node.path, "nvidia-cap" in node.path
            if node.host_path is None and not self._host.exists(path):
                # The toolkit does not make the nodes of nvidia-uvm either, but in its legacy mode.
                is_ours = is_slice or node.path in UVM_NODES or route == DRIVER_FOLDER
                if "modeset" in path or not is_ours:
                    continue
                # The modes are the driver's own.
                self._host.make_device_node(
                    path, node.major, node.minor, 0o444 if is_slice else 0o666
                )
                log.info("device node made path=%s", path)
            found[node.path] = (
                path if prefix and self._host.exists(path) else node.host_path or path
            )
        return found
