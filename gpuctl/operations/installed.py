"""Reading the settings that the installed programs run with."""

from gpuctl.config.serve import ServeSettings
from gpuctl.files.yaml_values import yaml_value
from gpuctl.kube import paths
from gpuctl.kube.client import Client
from gpuctl.objects.meta import Json, typed

_SOURCE = "the settings in the ConfigMap gpuctl"


async def installed_settings(client: Client, namespace: str) -> ServeSettings:
    """The defaults, where nothing is installed. Keys that this release lacks are ignored."""
    stored = await client.find(paths.path("/api/v1", "configmaps", namespace, "gpuctl"), Json)
    text = (stored or {}).get("data", {}).get("gpuctl.yaml") or "{}"
    return typed(yaml_value(text.encode(), _SOURCE), ServeSettings, _SOURCE)
