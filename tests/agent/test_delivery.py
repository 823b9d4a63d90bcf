"""Which route the agent takes on each kind of host, and what a container gets by it."""

import asyncio
import json
import os
import platform
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuctl.agent.deviceplugin.cri import describe
from gpuctl.agent.devices import delivery as delivery_module
from gpuctl.agent.devices.delivery import Delivery, Device, route_of
from gpuctl.agent.devices.driver_files import nvml_library
from gpuctl.agent.devices.host import Host
from gpuctl.agent.edits import Edits, Mount
from gpuctl.agent.gpu.base import ComputeInstance, DeviceNode, Instance
from gpuctl.config.agent import AgentSettings
from gpuctl.core.model.inventory import Card, MigSlice
from gpuctl.errors import RunError
from tests.testbed import hosts

PLACE = MigSlice("1g.10gb+me", 6, 1)
CONFIG = "/etc/nvidia-container-runtime/config.toml"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="making a device node needs root")


def containerd(version="2.0.4", default="runc", nvidia=False, **config):
    """As its CRI status describes it."""
    runtimes = {"runc": {"options": {"BinaryName": ""}}}
    if nvidia or default == "nvidia":
        runtimes["nvidia"] = {"options": {"BinaryName": "/usr/bin/nvidia-container-runtime"}}
    config["containerd"] = {"defaultRuntimeName": default, "runtimes": runtimes}
    return describe("containerd", f"v{version}", json.dumps(config))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "var").mkdir()
    (tmp_path / "var/run").symlink_to("/run")
    return tmp_path


@pytest.fixture
def delivery_on(root, monkeypatch):
    """The agent is in a pod, whose own CDI folder is the host's."""

    def make(runtime, got_driver=False, **settings):
        async def ask(*_):
            return runtime

        monkeypatch.setattr(delivery_module, "toolkit_mounted_nvml", lambda: got_driver)
        real = delivery_module.cdi.SpecFile
        with monkeypatch.context() as patch:
            patch.setattr(delivery_module.cdi, "SpecFile", lambda _: real(root / "run/cdi"))
            made = Delivery(AgentSettings(host_root=str(root), **settings), ask)
        asyncio.run(made.refresh())
        return made

    return make


def card(number, **more):
    made = Card(uuid=f"GPU-{number}", index=number, model="A100", memory_mib=81100)
    paths = {f"/dev/nvidia{number}": number, "/dev/nvidiactl": 255}
    return Device(replace(made, **more), [DeviceNode(p, 195, n, p) for p, n in paths.items()])


def sliced(uuid, minor):
    capability = DeviceNode(f"/dev/nvidia-caps/nvidia-cap{minor}", 508, minor, None)
    instance = Instance(1, PLACE, (ComputeInstance(0, uuid, "1g.10gb"),))
    return Device(card(0).card, [card(0).nodes[0], capability], instance)


def own_spec(root):
    return json.loads((root / "run/cdi/gpuctl.io.json").read_text())


def bottlerocket(root):
    lines = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
    hosts.write(root, CONFIG, lines + "accept-nvidia-visible-devices-as-volume-mounts = true\n")


def stale_spec(root):
    hosts.toolkit(root)
    (root / f"{hosts.LIBRARIES[1:]}/libcuda.so.{hosts.VERSION}").unlink()


def driver_only(root):
    hosts.driver(root, hosts.LIBRARIES, "the host")


OLD, CDI_OFF = {"version": "1.6.20"}, {"version": "1.7.24", "enableCDI": False}
ROUTES = {
    "Operator": (hosts.operator, containerd(nvidia=True), "cdi"),
    "Operator on CRI-O": (hosts.operator, describe("cri-o", "1.33.1", ""), "cdi"),
    "Operator, CDI off": (hosts.operator, containerd(nvidia=True, **CDI_OFF), "driver-folder"),
    "GKE": (hosts.gke, containerd(), "driver-folder"),
    "toolkit": (hosts.toolkit, containerd(), "cdi"),
    "toolkit, CDI on": (hosts.toolkit, containerd("1.7.24", enableCDI=True), "cdi"),
    "toolkit, CDI off": (hosts.toolkit, containerd(default="nvidia", **CDI_OFF), "variable"),
    "toolkit, before CDI": (hosts.toolkit, containerd(default="nvidia", **OLD), "variable"),
    "toolkit, no spec": (driver_only, containerd(default="nvidia"), "variable"),
    "toolkit, old driver's spec": (stale_spec, containerd(default="nvidia"), "variable"),
    "toolkit, other CDI folders": (
        hosts.toolkit,
        containerd(default="nvidia", cdiSpecDirs=["/etc/cdi"]),
        "variable",
    ),
    "Bottlerocket": (bottlerocket, containerd(default="nvidia", **CDI_OFF), "volume-mounts"),
}


@pytest.mark.parametrize("lay_out, runtime, route", ROUTES.values(), ids=ROUTES)
def test_auto_takes_the_route_that_works(root, delivery_on, lay_out, runtime, route):
    lay_out(root)
    delivery = delivery_on(runtime)
    assert (delivery.choice.route, delivery.choice.problem) == (route, "")
    assert route_of(delivery.edits(route, [card(0)])) == route


@pytest.mark.parametrize(
    "lay_out, runtime, advice",
    [
        (driver_only, containerd(), "--mode management"),
        (driver_only, containerd(nvidia=True), "--runtime-class nvidia"),
        (hosts.toolkit, containerd(**OLD), "containerd 1.6.20 ignores CDI"),
        (hosts.toolkit, containerd(**CDI_OFF), "enable_cdi = true"),
        (hosts.toolkit, describe("containerd", "1.7.24", ""), "does not say whether"),
        (stale_spec, containerd(), f"libcuda.so.{hosts.VERSION}, which is gone"),
    ],
)
def test_without_a_working_route_the_fix_is_named(root, delivery_on, lay_out, runtime, advice):
    lay_out(root)
    choice = delivery_on(runtime).choice
    assert choice.route == "" and advice in choice.problem


@pytest.mark.parametrize("runtime", [None, describe("docker", "27.0.1", ""), containerd(**OLD)])
def test_the_variable_stays_where_it_brought_the_agent_its_own_library(root, delivery_on, runtime):
    hosts.toolkit(root)
    choice = delivery_on(runtime, got_driver=True).choice
    assert (choice.route, choice.needs_runtime_class) == ("variable", False)


def test_a_runtime_that_is_not_the_default_needs_its_class(root, delivery_on):
    choice = delivery_on(containerd(nvidia=True), got_driver=True).choice
    assert (choice.route, choice.needs_runtime_class) == ("variable", True)


def test_emulated_cards_with_no_spec_go_by_the_variable(root, delivery_on):
    driver_only(root)
    assert delivery_on(containerd(), emulate="4xt4").choice.route == "variable"


@pytest.mark.parametrize("setting", ["variable", "volume-mounts", "cdi"])
def test_a_stated_route_is_kept(root, delivery_on, setting):
    hosts.operator(root)
    choice = delivery_on(containerd(nvidia=True), delivery=setting).choice
    assert choice.route == setting
    assert ("lists none; use CDI" in choice.problem) == (setting != "cdi")


def test_stated_cdi_offers_nothing_where_it_cannot_work(root, delivery_on):
    assert "no spec" in delivery_on(containerd(), delivery="cdi").choice.problem
    assert not delivery_on(containerd(), delivery="cdi").choice.route
    hosts.toolkit(root)
    assert not delivery_on(containerd(**OLD), delivery="cdi").choice.route


def test_a_host_that_cannot_be_read_gets_a_warning_beside_the_variable(delivery_on, monkeypatch):
    monkeypatch.setattr(Host, "is_forbidden", lambda _: True)
    choice = delivery_on(None, got_driver=True).choice
    assert choice.route == "variable" and "may not read the host's files" in choice.problem


def test_wsl_is_left_to_the_variable(root, delivery_on):
    hosts.toolkit(root)
    hosts.write(root, "/dev/dxg")
    assert delivery_on(containerd(default="nvidia")).choice.route == "variable"


@pytest.mark.parametrize("junk", ["kind: nvidia.com/gpu\ndevices: 3", "nvidia.com: [", "[" * 9999])
def test_a_damaged_spec_does_not_hide_a_good_one(root, delivery_on, junk):
    hosts.toolkit(root)
    hosts.write(root, "/run/cdi/a.yaml", junk + " # nvidia.com")
    assert delivery_on(containerd()).choice.evidence.endswith("/var/run/cdi/nvidia.yaml")


def test_cards_share_one_spec_and_each_has_only_its_own_nodes(root, delivery_on):
    nodes = {str(n): [f"/dev/nvidia{n}", f"/dev/dri/card{n + 1}"] for n in range(2)}
    hosts.toolkit(root, nodes | {"all": [path for each in nodes.values() for path in each]})
    edits = delivery_on(containerd()).edits("cdi", [card(0), card(1)])
    spec = own_spec(root)
    assert edits.cdi_devices == ("gpuctl.io/gpu=GPU-0", "gpuctl.io/gpu=GPU-1")
    assert [[n["path"] for n in d["containerEdits"]["deviceNodes"]] for d in spec["devices"]] == [
        ["/dev/nvidia0", "/dev/nvidiactl", "/dev/dri/card1"],
        ["/dev/nvidia1", "/dev/nvidiactl", "/dev/dri/card2"],
    ]
    assert json.dumps(spec).count("update-ldcache") == 1
    assert spec["containerEdits"]["env"] == ["NVIDIA_VISIBLE_DEVICES=void"]


def test_a_card_with_hard_limits_gets_the_hook_that_sets_them_early(root, delivery_on):
    hosts.operator(root)
    delivery_on(containerd()).edits("cdi", [card(0, enforcement="cgroup"), card(1)])
    limited, plain = (each["containerEdits"] for each in own_spec(root)["devices"])
    assert limited["hooks"][0]["args"][1:] == [
        *("apply-cuda-memory-limits", "--driver-root", hosts.OPERATOR_DRIVER, "--gpu-id", "GPU-0")
    ]
    assert "hooks" not in plain


def test_the_hooks_figures_are_in_the_spec_where_no_env_from_overrides_them(root, delivery_on):
    hosts.operator(root)
    limits = Edits(env={"NVIDIA_GPU_MEMORY_LIMIT": "4096", "NVIDIA_GPU_MEMORY_REQUEST": "0"})
    edits = delivery_on(containerd()).edits("cdi", [card(0, enforcement="cgroup")], limits)
    entries = {f"gpuctl.io/gpu={d['name']}": d["containerEdits"] for d in own_spec(root)["devices"]}
    applied = [each for name in edits.cdi_devices for each in entries[name].get("env", ())]
    assert applied == [f"{name}={value}" for name, value in limits.env.items()]


@needs_root
def test_the_node_of_nvidia_uvm_is_made_for_a_toolkit_that_would_leave_it_out(root, delivery_on):
    device = Device(card(0).card, [*card(0).nodes, DeviceNode("/dev/nvidia-uvm", 509, 0, None)])
    edits = delivery_on(containerd(default="nvidia")).edits("variable", [device])
    assert (root / edits.device_nodes["/dev/nvidia-uvm"][1:]).stat().st_rdev == os.makedev(509, 0)


def test_a_slices_name_follows_a_new_slice_and_goes_with_it(root, delivery_on):
    hosts.operator(root)
    delivery = delivery_on(containerd())
    first = delivery.edits("cdi", [sliced("MIG-1", 12)])
    assert delivery.edits("cdi", [sliced("MIG-2", 21)]) == first
    (entry,) = own_spec(root)["devices"]
    assert [each["minor"] for each in entry["containerEdits"]["deviceNodes"]] == [0, 21]
    delivery.forget_slice("GPU-0", PLACE)
    assert list(root.glob("run/cdi/gpuctl*")) == []


def test_no_container_is_served_once_the_spec_is_gone(root, delivery_on):
    hosts.toolkit(root)
    delivery = delivery_on(containerd())
    (root / "run/cdi/nvidia.yaml").unlink()
    with pytest.raises(RunError, match="would have no driver"):
        delivery.edits("cdi", [card(0)])


def test_gkes_folder_is_mounted_whole(root, delivery_on):
    hosts.gke(root)
    edits = delivery_on(containerd()).edits("driver-folder", [card(1)])
    assert edits.mounts[0] == Mount("/usr/local/nvidia", hosts.GKE_DRIVER, True)
    assert list(edits.device_nodes) == ["/dev/nvidia1", "/dev/nvidiactl"]


@pytest.mark.parametrize("lay_out", [hosts.gke, hosts.operator])
def test_an_image_of_either_family_finds_the_driver_with_no_library_path(
    root, delivery_on, lay_out
):
    lay_out(root)
    mounts = delivery_on(containerd(**OLD)).edits("driver-folder", [card(0)]).mounts
    folders = (f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64")
    needed = {f"{at}/{name}" for at in folders for name in ("libcuda.so.1", "libnvidia-ml.so.1")}
    assert needed <= {each.container_path for each in mounts}


def test_a_driver_container_gives_its_own_nodes_and_only_the_drivers_libraries(root, delivery_on):
    hosts.operator(root)
    hosts.write(root, f"{hosts.OPERATOR_DRIVER}/dev/nvidia0")
    edits = delivery_on(containerd(**OLD)).edits("driver-folder", [card(0)])
    mounts = {each.container_path: each.host_path for each in edits.mounts}
    assert mounts["/usr/local/nvidia/lib64/libcuda.so.1"] == (
        f"{hosts.OPERATOR_DRIVER}{hosts.LIBRARIES}/libcuda.so.{hosts.VERSION}"
    )
    assert not [path for path in mounts if "libc.so" in path]
    assert edits.device_nodes["/dev/nvidia0"] == f"{hosts.OPERATOR_DRIVER}/dev/nvidia0"


@needs_root
@pytest.mark.parametrize("route", ["variable", "volume-mounts"])
def test_a_slices_capability_node_is_made_on_the_host(root, delivery_on, route):
    edits = delivery_on(containerd(default="nvidia")).edits(route, [sliced("MIG-1", 12)])
    assert (root / "dev/nvidia-caps/nvidia-cap12").stat().st_rdev == os.makedev(508, 12)
    assert "/dev/nvidia-caps/nvidia-cap12" in edits.device_nodes
    named = [edits.env["NVIDIA_VISIBLE_DEVICES"], *(m.container_path for m in edits.mounts)]
    assert named[-1].rpartition("/")[2] == "MIG-1"


@pytest.mark.parametrize(
    "lay_out, origin",
    [(hosts.gke, "GKE"), (hosts.operator, "the Operator"), (driver_only, "the host")],
)
def test_the_agent_finds_nvml_with_no_help_from_a_runtime(root, lay_out, origin, monkeypatch):
    monkeypatch.setattr("gpuctl.agent.devices.driver_files.toolkit_mounted_nvml", lambda: False)
    lay_out(root)
    library = nvml_library(AgentSettings(host_root=str(root)))
    assert library.read_text() == f"libnvidia-ml.so of {origin}\n"


def test_the_hosts_links_stay_inside_a_root_that_is_itself_a_link(root):
    hosts.write(root, "/run/cdi/a.yaml")
    assert Host(root).local("/var/run/../../../run/./cdi") == root / "run/cdi"
    assert Host(Path("/proc/self/root")).exists(str(root / "run/cdi/a.yaml"))
