"""Other systems' settings, which they keep as YAML inside a ConfigMap."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpuctl.inputs.kinds import kubeai
from gpuctl.objects.dialects import hami, replica_limits
from gpuctl.objects.meta import Json

MAY_HOLD_SETTINGS = re.compile(rb"device-config\.yaml|resourceProfiles:|timeSlicing|\bmps:")
"""A quick test of a ConfigMap's JSON."""


class Setting(NamedTuple):
    """One section of such a file, and where a dump keeps it."""

    group: str
    kind: str
    name: str
    spec: Json


def settings_in(data: Mapping[str, Any], label: str) -> Iterator[Setting]:
    """What a ConfigMap's `data` has of HAMi's, KubeAI's and NVIDIA's device plugin's settings."""
    from gpuctl.files.yaml_values import yaml_documents  # slow to load; JSON does not need it

    for file, text in data.items():
        if not isinstance(text, str):
            continue
        is_hami = file == hami.SETTINGS[1]
        is_kubeai = file == "system.yaml" and "resourceProfiles:" in text
        is_plugin = re.search("^sharing:", text, re.MULTILINE) and "replicas" in text
        if not (is_hami or is_kubeai or is_plugin):
            continue
        for _, value in yaml_documents(text.encode(), f"{label}, {file}"):
            if is_hami and (section := _mapping(value, "nvidia")) and hami.are_settings(section):
                yield Setting(*hami.SETTINGS, "", section)
            if sharing := _mapping(value, "sharing"):
                yield Setting(*replica_limits.SETTINGS, file, sharing)
            profiles = _mapping(value, "resourceProfiles")
            for name in profiles:
                yield Setting(kubeai.GROUP, kubeai.PROFILE, name, _mapping(profiles, name))


def _mapping(value: Any, key: str) -> Json:
    inner = value.get(key) if isinstance(value, dict) else None
    return inner if isinstance(inner, dict) else {}
