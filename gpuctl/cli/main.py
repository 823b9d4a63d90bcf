"""The `gpuctl` command."""

import gc
import importlib
import os
import sys
from typing import Any

import click

from gpuctl.errors import InputError, RunError
from gpuctl.text import printable

# Each command's module is loaded only when needed, and imports its program only when it runs.
_MODULES = {
    "simulate": "simulate",
    "plan": "plan",
    "usage": "usage",
    "explain": "explain",
    "status": "status",
    "audit": "audit",
    "repack": "repack",
    "cordon": "cordon",
    "uncordon": "cordon",
    "drain": "cordon",
    "node": "node",
    "doctor": "doctor",
    "manifests": "manifests",
    "serve": "services",
    "agent": "agent",
    "controller": "services",
    "dump-config": "dump_config",
}


class _Commands(click.Group):
    """Loads a command when it is named, and turns known errors into exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"gpuctl.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, RunError) as error:
            click.echo(f"gpuctl: {printable(str(error))}", err=True)
            sys.exit(2 if isinstance(error, InputError) else 1)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="gpuctl", prog_name="gpuctl")
def gpuctl() -> None:
    """Share NVIDIA GPUs on Kubernetes."""


def main() -> None:
    # The arrays are small, so NumPy's extra threads would only spin beside the real work.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Nearly all that is made lives long, and the default would spend a third of a run collecting.
    gc.set_threshold(50_000, 20, 100)
    try:
        gpuctl(prog_name="gpuctl")
    finally:
        gc.freeze()  # spares the collection at exit
