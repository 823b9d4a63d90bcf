"""`gpuctl dump-config`."""

import json
from pathlib import Path
from typing import Any

import click

from gpuctl.cli.options import settings_options
from gpuctl.cli.plugins import load_policy_plugins
from gpuctl.config.schema import GROUPS, json_schema
from gpuctl.errors import InputError


@click.command("dump-config")
@click.option("-o", "--output", type=click.Path(), metavar="FILE", help="Write to FILE.")
@click.option("--schema", is_flag=True, help="Print the JSON Schema of the settings instead.")
@settings_options(*GROUPS)
def dump_config(output: str | None, schema: bool, **flags: Any) -> None:
    """Print the effective settings, as a file for --config."""
    import yaml

    from gpuctl.config.checks import check_as_the_programs_would
    from gpuctl.config.load import effective

    if schema:
        text = json.dumps(json_schema(), indent=2) + "\n"
    else:
        load_policy_plugins()
        values = effective(flags)
        check_as_the_programs_would(values)
        text = yaml.safe_dump(values, sort_keys=False)
    if output in (None, "-"):
        click.echo(text, nl=False)
        return
    try:
        Path(str(output)).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}; check --output") from error
