"""`gpuctl serve` and `gpuctl controller`."""

from typing import Any

import click

from gpuctl.cli.options import settings_options
from gpuctl.cli.plugins import load_policy_plugins
from gpuctl.config.controller import ControllerSettings
from gpuctl.config.serve import ServeSettings


@click.command()
@settings_options(ServeSettings)
def serve(**flags: Any) -> None:
    """Run the scheduler extender; with TLS, the webhook and usage API too."""
    from gpuctl.config.load import load
    from gpuctl.runtime.process import run_service
    from gpuctl.server.main import main

    load_policy_plugins()
    run_service(main, load(ServeSettings, flags))


@click.command()
@settings_options(ControllerSettings)
def controller(**flags: Any) -> None:
    """Run the lifecycle controller."""
    from gpuctl.config.load import load
    from gpuctl.controller.main import main
    from gpuctl.runtime.process import run_service

    run_service(main, load(ControllerSettings, flags))
