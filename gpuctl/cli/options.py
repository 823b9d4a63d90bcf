"""Flags made from the settings, so that the two cannot drift apart."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from gpuctl.config.common import Settings
from gpuctl.config.schema import Setting, settings_of

F = TypeVar("F", bound=Callable[..., Any])
_METAVARS = {"integer": "N", "number": "N", "array": "A,B"}


def settings_options(*groups: type[Settings]) -> Callable[[F], F]:
    """Adds `--config` and a flag for each setting. Pass the `**flags` to `gpuctl.config.load`."""

    def decorate(command: F) -> F:
        for setting in reversed(settings_of(groups)):
            command = _option(setting)(command)
        described = "Settings file; see `gpuctl dump-config`."
        return click.option("--config", type=click.Path(), metavar="FILE", help=described)(command)

    return decorate


def _option(setting: Setting) -> Callable[[F], F]:
    schema, flag = setting.schema, setting.flag
    default = schema["default"]
    shown = ",".join(default) if isinstance(default, list) else str(default).lower()
    described = schema["description"] + (f"  [default: {shown}]" if shown else "")
    if schema.get("type") == "boolean":
        return click.option(f"{flag}/--no-{flag[2:]}", setting.name, default=None, help=described)
    if "enum" in schema:
        return click.option(flag, type=click.Choice(schema["enum"]), help=described)
    if schema.get("items", {}).get("type") == "object":
        return click.option(flag, metavar="YAML", help=described)
    return click.option(flag, metavar=_METAVARS.get(schema.get("type", ""), "TEXT"), help=described)
