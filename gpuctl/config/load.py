"""Working out the effective settings."""

import contextlib
import difflib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jsonschema
import msgspec
import yaml

from gpuctl.config.common import Settings
from gpuctl.config.schema import FORMAT_VERSION, GROUPS, Setting, json_schema, settings_of
from gpuctl.errors import InputError
from gpuctl.text import quoted

S = TypeVar("S", bound=Settings)
Flags = Mapping[str, Any]
"""By setting name, None where not given; and `config`, the file's path."""

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_LARGEST_FILE_BYTES = 2**20


def load(group: type[S], flags: Flags, environ: Mapping[str, str] = os.environ) -> S:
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
    """Text that is not of the setting's type is returned as it is, for the schema to refuse."""
    with contextlib.suppress(ValueError):
        match setting.schema.get("type"):
            case "integer":
                return int(text)
            case "number":
                return float(text)
            case "boolean":
                return _BOOLEANS.get(text.lower(), text)
            case "array":
                return [item.strip() for item in text.split(",") if item.strip()]
    return text


def _check(schema: dict[str, Any], value: object, source: str) -> None:
    error = next(jsonschema.Draft202012Validator(schema).iter_errors(value), None)
    if error is None and not (isinstance(value, float) and math.isnan(value)):
        return
    if error is None or error.validator in ("type", "pattern"):
        expected = "" if error and error.validator == "pattern" else f" as {schema.get('type')}"
        problem = f"{quoted(value)} is not valid{expected}"
    else:
        problem = error.message
    raise InputError(f"{source}: {problem}. Expected: {schema['description']}")


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, of which YAML would silently keep the last, and aliases."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases are not supported; write the value out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise yaml.YAMLError(f"{max(keys, key=keys.count)} is given twice; keep one")
        return super().construct_mapping(node, deep)


def _read_file(path: str) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_LARGEST_FILE_BYTES + 1)
        if len(content) > _LARGEST_FILE_BYTES:
            raise yaml.YAMLError("it is larger than 1 MiB")
        documents = [each for each in yaml.load_all(content, _Loader) if each is not None] or [{}]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check --config") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a settings file: {' '.join(str(error).split())}"
        ) from error
    if len(documents) > 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold one mapping of settings; see `gpuctl dump-config`")
    properties = json_schema()["properties"]
    for key, value in documents[0].items():
        if key not in properties:
            close = difflib.get_close_matches(str(key), list(properties), 1)
            fix = f"did you mean {close[0]}?" if close else "`gpuctl dump-config` lists them all"
            raise InputError(f"{path}: there is no setting {quoted(key)}; {fix}")
        _check(properties[key], value, f"{path}: {key}")
    return documents[0]
