"""`gpuctl doctor`."""

import sys
from typing import Any

import click

from gpuctl.cli import output
from gpuctl.cli.options import settings_options
from gpuctl.config.agent import AgentSettings

# It accepts all of the agent's flags, so that those can be pasted, but only these matter.
_SHOWN = {
    "form",
    "config",
    "emulate",
    "state_dir",
    "cgroup_root",
    "driver_timeout_seconds",
    "unified_memory_mib",
    "ignored_memory_mib",
    "limit_library_image",
    "limit_library",
    "limit_library_dir",
    "hand_off",
    "delivery",
    "cdi_dirs",
    "driver_root",
    "runtime_socket",
    "host_root",
}


@click.command()
@click.option(
    "-o",
    "--output",
    "form",
    type=click.Choice(["text", "json"]),
    default="text",
    help="json is for attaching to a bug report.",
)
@settings_options(AgentSettings)
def doctor(form: str, **flags: Any) -> None:
    """Check this host's driver, cards and route into a container. Exit 1 if a check fails.

    It needs no cluster, takes the agent's settings, and changes no setting of a card.
    """
    import asyncio

    from gpuctl.agent.doctor.examine import examine
    from gpuctl.agent.doctor.report import render
    from gpuctl.config.load import load

    report = asyncio.run(examine(load(AgentSettings, flags)))
    if form == "json":
        output.show_json(report)
    else:
        output.show(render(report))
    sys.exit(0 if report.ok else 1)


for _option in doctor.params:
    if isinstance(_option, click.Option):
        _option.hidden = _option.name not in _SHOWN
