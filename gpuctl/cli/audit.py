"""`gpuctl audit`."""

import sys
import time
from typing import TYPE_CHECKING, Any

import click

from gpuctl.cli import output, sources
from gpuctl.cli.options import settings_options
from gpuctl.config.common import AccessSettings
from gpuctl.text import counted

if TYPE_CHECKING:
    from gpuctl.diagnose.audit import Audit

_SECOND_LOOK_S = 2.0


@click.command()
@click.option("-o", "--output", "form", type=click.Choice(["text", "json"]), default="text")
@sources.from_option
@settings_options(AccessSettings)
def audit(form: str, files: tuple[str, ...], **flags: Any) -> None:
    """Compare records, cards, the kubelets' reports and serve's ledger. Exit 1 on drift."""
    from gpuctl.diagnose.audit import audit as compare
    from gpuctl.inputs.build import build
    from gpuctl.report.terminal import wrap

    def look() -> "Audit":
        dump = sources.read(files, flags, ledger=True)
        result = compare(dump, build(dump))
        result.unchecked += dump.warnings
        return result

    result = look()
    if result.findings and not files:
        # A cluster's lists are not of one moment, so only what is found twice counts.
        time.sleep(_SECOND_LOOK_S)
        first, result = set(result.findings), look()
        result.findings = [finding for finding in result.findings if finding in first]
    if form == "json":
        output.show_json({"version": 1, "findings": result.findings, "unchecked": result.unchecked})
    else:
        verdict = counted(len(result.findings), "finding") if result.findings else "No drift"
        lines = [f"{verdict} among {counted(result.pods, 'GPU pod')}."]
        for each in result.findings:
            lines += wrap(f"{each.check} on {each.node}: {', '.join(each.pods)}: {each.message}")
        output.show("\n".join(lines))
    output.warn([f"not checked: {what}" for what in result.unchecked])
    sys.exit(1 if result.findings else 0)
