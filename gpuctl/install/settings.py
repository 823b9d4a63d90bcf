"""The settings that the installed programs get, checked as those programs would check them."""

from pathlib import PurePosixPath

from gpuctl.config.addresses import EVERY_INTERFACE, require_distinct, split_address
from gpuctl.config.checks import check_as_the_programs_would
from gpuctl.config.load import effective
from gpuctl.errors import InputError
from gpuctl.hardware.presets import PRESETS
from gpuctl.install.options import Options
from gpuctl.install.workloads import agent_pod, serve_flags
from gpuctl.objects.meta import Json
from gpuctl.text import quoted

CLIENT_ONLY = ("kubeconfig", "context", "namespace")
"""These tell a command where the installation is, and mean nothing inside it."""
DECIDED = ("nodeName", "replicaName", "tlsSecret", "tlsCertFile", "tlsKeyFile", "tlsCaFile")
"""The manifests decide these."""
_LISTENING = ("metricsListen", "webhookListen", "usageListen")


def changed(given: Json) -> Json:
    """The settings to store: those that differ from their defaults."""
    usual = effective({}, {})
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in given.items()
        if value != usual[key] and key not in CLIENT_ONLY
    }


def check(options: Options) -> None:
    """Refuse settings with which a pod would not be admitted, or its program would not start."""
    settings = options.settings
    if (preset := settings.get("emulate")) and preset.casefold() not in PRESETS:
        raise InputError(
            f"emulate is {quoted(preset)}, and the agents' pods have no machine file; "
            f"use one of {', '.join(PRESETS)}"
        )
    passed = serve_flags(options)
    for key in ("tlsSecret", "tlsCertFile"):
        if key in settings and key not in passed:
            raise InputError(
                f"{key} is {quoted(settings[key])}, but the manifests choose the certificate; "
                "remove the setting, and give your own with --supplied-tls SECRET"
            )
    check_as_the_programs_would(settings | passed)
    addresses = {key: passed[key] for key in ("listen", *_LISTENING)}
    require_distinct(addresses | {"kube-scheduler": f":{options.scheduler_port}"})
    for key, address in addresses.items():
        # The pods drop all capabilities, and only some runtimes open the low ports to them.
        if address and split_address(address)[1] < 1024:
            raise InputError(f"{key} is {settings[key]}; use a port from 1024 to 65535")
    _check_mounts(agent_pod(options)["spec"])


def _check_mounts(pod: Json) -> None:
    for volume in pod["volumes"]:
        path = PurePosixPath(volume.get("hostPath", {}).get("path", "/"))
        if not path.is_absolute() or ".." in path.parts:
            raise InputError(
                f"a setting names the host's {quoted(str(path))}; write its path from /, without .."
            )
    paths = [PurePosixPath(mount["mountPath"]) for mount in pod["containers"][0]["volumeMounts"]]
    if len(set(paths)) < len(paths):
        raise InputError(
            f"the agent's pod would mount {max(paths, key=paths.count)} twice; "
            "give each setting a folder of its own"
        )


def overridden(options: Options, given: Json) -> list[str]:
    """A warning for each setting that the manifests' own flags outrank."""
    warnings = [
        f"{key} is ignored: the manifests set it" for key in DECIDED if key in options.settings
    ]
    for key in _LISTENING:
        if given[key] and split_address(given[key])[0] not in EVERY_INTERFACE:
            warnings.append(f"only the port of {key} is used: a pod listens on all its addresses")
    if given["namespace"] not in (options.namespace, effective({}, {})["namespace"]):
        warnings.append(
            f"namespace is {given['namespace']} in the settings, but this installs in "
            f"{options.namespace}; give --namespace to change that"
        )
    return warnings
