"""Which route brings the driver and the cards into a container on this node. No I/O.

A wrong route fails in silence: the container starts, and has no driver library. So `auto` takes a
route only on evidence, and otherwise none. `docs/delivery.rst` describes the routes.
"""

from msgspec import Struct, field
from msgspec.structs import replace

from gpuctl.agent.devices.toolkit import ToolkitConfig

CDI, VARIABLE, VOLUME_MOUNTS, DRIVER_FOLDER = "cdi", "variable", "volume-mounts", "driver-folder"

# The usual mode fails on a card that is in MIG mode and has no slice.
_MAKE_SPEC = (
    "run `nvidia-ctk cdi generate --output /etc/cdi/nvidia.yaml` "
    "(with MIG, add `--mode management --vendor management.nvidia.com`)"
)
_FORBIDDEN = (
    "the agent may not read the host's files, so it cannot tell whether containers get the driver; "
    "let it read hostRoot, or set delivery (volume-mounts on Bottlerocket)"
)


class Runtime(Struct, frozen=True, kw_only=True):
    """What the container runtime says of itself."""

    name: str
    """Such as ``containerd 1.7.24``."""
    honours_cdi: bool | None
    """None if it does not say."""
    cdi_dirs: tuple[str, ...] | None = None
    default_handler: str | None = None
    nvidia_handlers: dict[str, str] = {}
    """The handlers that are NVIDIA's runtime, with their programs."""


class Facts(Struct, frozen=True, kw_only=True):
    """What was found on the node. Paths are empty where nothing was."""

    runtime: Runtime | None = None
    spec: str = ""
    """A CDI spec of NVIDIA's."""
    spec_lacks: str = ""
    """A file that the spec names and that is gone."""
    unread_cdi_dir: str = ""
    """The folder that gpuctl writes specs to, if the runtime does not read it."""
    driver_root: str = ""
    toolkit: ToolkitConfig = field(default_factory=ToolkitConfig)
    agent_got_driver: bool = False
    """The toolkit has handled the agent's own pod, whose runtime class GPU pods get too."""
    in_pod: bool = False
    host_forbidden: bool = False
    """The agent may not read the host's files, so what was not found may yet be there."""
    emulated: bool = False
    wsl: bool = False


class Choice(Struct, frozen=True):
    """The route, or why there is none."""

    route: str
    """Empty if no container could get the driver."""
    evidence: str
    problem: str = ""
    """With its fix. Beside a route, it is a warning."""
    needs_runtime_class: bool = False
    """The route works only for pods that name NVIDIA's runtime."""
    dra_problem: str = ""
    """Why the node's runtime could not serve pods through DRA, with the fix."""


def choose(setting: str, facts: Facts) -> Choice:
    """`setting` is the value of `delivery`."""
    return replace(_route(setting, facts), dra_problem=_against_dra(setting, facts))


def _route(setting: str, facts: Facts) -> Choice:
    if setting == "auto":
        choice = _automatic(facts)
        if facts.host_forbidden and not facts.emulated:
            return replace(choice, problem=_FORBIDDEN)
        return choice
    chosen = f"delivery is set to {setting}"
    if setting == CDI:
        ignored = facts.runtime is not None and facts.runtime.honours_cdi is False
        problem = "" if facts.emulated and not facts.spec else _against_cdi(facts)
        return Choice("" if problem and (ignored or not facts.spec) else CDI, chosen, problem)
    if setting == DRIVER_FOLDER:
        if facts.driver_root:
            return Choice(DRIVER_FOLDER, f"{chosen}, and the driver is in {facts.driver_root}")
        return Choice("", chosen, "no folder with the driver's libraries was found; set driverRoot")
    # The operator may know of a way, such as an OCI hook, that the agent cannot see.
    problem = "" if facts.emulated else _against_toolkit(facts, setting) or _not_handled(facts)
    return Choice(setting, chosen, problem and f"containers may get no driver library: {problem}")


def _automatic(facts: Facts) -> Choice:
    runtime, no_cdi = facts.runtime, _against_cdi(facts)
    if runtime and not no_cdi:
        return Choice(CDI, f"{runtime.name} honours CDI, and NVIDIA's spec is {facts.spec}")
    route = VARIABLE if facts.toolkit.variable else VOLUME_MOUNTS
    refused, unhandled = _against_toolkit(facts, route), _not_handled(facts)
    by_class = bool(
        runtime
        and runtime.nvidia_handlers
        and runtime.default_handler not in runtime.nvidia_handlers
    )
    if not refused and not unhandled:
        how = "is a runtime class" if by_class else "handles every pod"
        return Choice(route, f"NVIDIA's container toolkit {how}", needs_runtime_class=by_class)
    # The host's own root is left to the toolkit, which knows more of the driver's files.
    if facts.driver_root not in ("", "/"):
        return Choice(DRIVER_FOLDER, f"the driver is in {facts.driver_root}")
    if not refused and facts.emulated:
        return Choice(route, "the cards are emulated")
    # Outside a pod, the agent's own start proves nothing either way.
    unknown = runtime is None or runtime.default_handler is None
    if not refused and not facts.in_pod and (by_class or (unknown and facts.toolkit.path)):
        return Choice(route, "NVIDIA's container toolkit is installed", unhandled, by_class)
    return Choice(
        "",
        "no route works",
        f"containers would get no driver library. For CDI: {no_cdi}. "
        f"Or, for NVIDIA's runtime: {refused or unhandled}",
    )


def _against_cdi(facts: Facts) -> str:
    if facts.wsl:
        return "under WSL a card has no device node of its own; use the variable"
    if not facts.spec:
        return f"there is no spec of NVIDIA's; {_MAKE_SPEC}"
    if problem := _ignores_specs(facts):
        return problem
    if facts.spec_lacks:
        return f"{facts.spec} names {facts.spec_lacks}, which is gone; {_MAKE_SPEC}"
    return ""


def _against_dra(setting: str, facts: Facts) -> str:
    """Why a claim's devices would not arrive. They go in a spec of gpuctl's, whatever the route."""
    unknown = facts.runtime is None or facts.runtime.honours_cdi is None
    return "" if unknown and (setting == CDI or facts.emulated) else _ignores_specs(facts)


def _ignores_specs(facts: Facts) -> str:
    runtime = facts.runtime
    if runtime is None or runtime.honours_cdi is None:
        name = runtime.name if runtime else "the container runtime"
        return f"{name} does not say whether it honours CDI; set runtimeSocket, or delivery: cdi"
    if not runtime.honours_cdi:
        return f"{runtime.name} ignores CDI; use containerd 2, or 1.7 with enable_cdi = true"
    if facts.unread_cdi_dir:
        theirs = ", ".join(runtime.cdi_dirs or ())
        return (
            f"{runtime.name} does not read {facts.unread_cdi_dir}; end cdiDirs with one of {theirs}"
        )
    return ""


def _against_toolkit(facts: Facts, route: str) -> str:
    """Why NVIDIA's runtime would not act on this kind of request."""
    toolkit = facts.toolkit
    if not toolkit.knows_uuids:
        return f"{toolkit.path} has it look cards up in a spec that lists none; use CDI"
    if not (toolkit.variable if route == VARIABLE else toolkit.volume_mounts):
        return (
            f"{toolkit.path or 'its configuration'} does not accept the request; set "
            "accept-nvidia-visible-devices-as-volume-mounts = true there, and delivery: auto"
        )
    return ""


def _not_handled(facts: Facts) -> str:
    """Why NVIDIA's runtime may not see GPU pods at all."""
    runtime = facts.runtime
    if facts.agent_got_driver or (runtime and runtime.default_handler in runtime.nvidia_handlers):
        return ""
    if runtime and runtime.nvidia_handlers:
        name = min(runtime.nvidia_handlers)
        return f"it is not the default; install with --runtime-class {name}"
    if runtime and runtime.default_handler is not None:
        return (
            f"{runtime.name} does not have it; install NVIDIA's container toolkit and run "
            "`nvidia-ctk runtime configure --runtime containerd --set-as-default`"
        )
    return "nothing shows that it handles pods; make it the default, or set delivery: variable"
