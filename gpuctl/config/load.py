"""Working out the effective settings."""

import contextlib
import difflib
import math
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import jsonschema
import msgspec

from gpuctl.config.common import Settings
from gpuctl.config.schema import FORMAT_VERSION, GROUPS, RETIRED, Setting, json_schema, settings_of
from gpuctl.errors import InputError
from gpuctl.files.encoding import read_utf8
from gpuctl.files.yaml_values import yaml_value
from gpuctl.text import quoted

S = TypeVar("S", bound=Settings)
Flags = Mapping[str, Any]
"""By setting name, None where not given; and `config`, the file's path."""

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_LARGEST_FILE_BYTES = 2**20


def load(group: type[S], flags: Flags, environ: Mapping[str, str] = os.environ) -> S:
    """One program's settings, from the flags, the variables, the file and the defaults."""
    return build(group, _given(flags, environ))


def effective(flags: Flags, environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Every setting of every command, as a file holds them."""
    given = _given(flags, environ)
    values: dict[str, Any] = {"version": FORMAT_VERSION}
    for group in GROUPS:
        values |= as_mapping(build(group, given))
    return values


def as_mapping(settings: Settings) -> dict[str, Any]:
    values: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings))
    return values


def build(group: type[S], given: Mapping[str, Any]) -> S:
    """One program's settings, from values by key. Those of other programs are ignored."""
    try:
        return msgspec.convert(given, group, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"settings: {error}") from error


def _given(flags: Flags, environ: Mapping[str, str]) -> dict[str, Any]:
    path = flags.get("config") or environ.get("GPUCTL_CONFIG")
    given = _read_file(path) if path else {}
    for setting in settings_of():
        # Unknown variables are left alone: Kubernetes and the agent set GPUCTL_* ones too.
        sources = [(setting.variable, environ.get(setting.variable) or None)]
        for source, value in [*sources, (setting.flag, flags.get(setting.name))]:
            if value is not None:
                given[setting.key] = _parse(setting, value) if isinstance(value, str) else value
                _check(setting.schema, given[setting.key], source)
    return given


def _parse(setting: Setting, text: str) -> object:
    """A flag's or variable's text as the setting's type, or unchanged for the schema to refuse."""
    with contextlib.suppress(ValueError):
        match setting.schema.get("type"):
            case "integer":
                return int(text)
            case "number":
                return float(text)
            case "boolean":
                return _BOOLEANS.get(text.lower(), text)
            case "array" if setting.schema["items"].get("type") == "object":
                return yaml_value(text.encode(), setting.flag)
            case "array":
                return [item.strip() for item in text.split(",") if item.strip()]
    return text


def _check(schema: dict[str, Any], value: object, source: str) -> None:
    error = next(jsonschema.Draft202012Validator(schema).iter_errors(value), None)
    if error is None and not (isinstance(value, float) and math.isnan(value)):
        return
    if error is None or error.validator in ("type", "pattern"):
        kind = error.validator_value if error else schema["type"]
        expected = "" if error and error.validator == "pattern" else f" as {kind}"
        problem = f"{quoted(error.instance if error else value)} is not valid{expected}"
    else:
        problem = error.message
    raise InputError(f"{source}: {problem}. Expected: {schema['description']}")


def _read_file(path: str) -> dict[str, Any]:
    values = yaml_value(read_utf8(path, most_bytes=_LARGEST_FILE_BYTES), path)
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold one mapping of settings; see `gpuctl dump-config`")
    values = {key: value for key, value in (values or {}).items() if key not in RETIRED}
    properties = json_schema()["properties"]
    for key, value in values.items():
        if key not in properties:
            close = difflib.get_close_matches(str(key), list(properties), 1)
            fix = f"did you mean {close[0]}?" if close else "`gpuctl dump-config` lists them all"
            raise InputError(f"{path}: there is no setting {quoted(key)}; {fix}")
        _check(properties[key], value, f"{path}: {key}")
    return values
