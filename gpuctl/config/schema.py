"""Every setting, and the one JSON Schema that validates them."""

import functools
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from gpuctl.config.agent import AgentSettings
from gpuctl.config.common import Settings
from gpuctl.config.controller import ControllerSettings
from gpuctl.config.serve import ServeSettings

FORMAT_VERSION = 1
RETIRED = ("planAhead",)
"""Settings that a stored file may have, and that no longer mean anything."""
GROUPS: tuple[type[Settings], ...] = (ServeSettings, AgentSettings, ControllerSettings)


class Setting(Struct, frozen=True):
    """One setting, under each of its names."""

    name: str
    key: str
    schema: dict[str, Any]

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "GPUCTL_" + self.name.upper()


@functools.cache
def _settings_of(group: type[Settings]) -> list[Setting]:
    fields = msgspec.structs.fields(group)
    schemas = [msgspec.json.schema(f.type) | {"default": _plain(f.default)} for f in fields]
    return [Setting(f.name, f.encode_name, s) for f, s in zip(fields, schemas, strict=True)]


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def settings_of(groups: Iterable[type[Settings]] = GROUPS) -> list[Setting]:
    return list({each.name: each for group in groups for each in _settings_of(group)}.values())


def json_schema() -> dict[str, Any]:
    version = {"description": "Format of this file.", "enum": [FORMAT_VERSION]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "gpuctl configuration",
        "type": "object",
        "additionalProperties": False,
        "properties": {"version": version} | {each.key: each.schema for each in settings_of()},
    }
