"""`gpuctl agent`."""

from typing import Any

import click

from gpuctl.cli.options import settings_options
from gpuctl.config.agent import AgentSettings


@click.command()
@settings_options(AgentSettings)
def agent(**flags: Any) -> None:
    """Run the node agent: inventory, device plugin, MIG slices and limits."""
    from gpuctl.agent.main import main
    from gpuctl.config.load import load
    from gpuctl.runtime.process import run_service

    run_service(main, load(AgentSettings, flags))
