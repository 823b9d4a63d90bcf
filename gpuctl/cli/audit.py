"""`gpuctl audit`."""

import sys
import time
from typing import TYPE_CHECKING, Any

import click

from gpuctl.cli import output, sources
from gpuctl.cli.options import settings_options
from gpuctl.config.common import ClusterSettings
from gpuctl.objects.installation import SEE_GPUS_LABEL
from gpuctl.text import counted, listed

if TYPE_CHECKING:
    from gpuctl.diagnose.audit import Audit

_SECOND_LOOK_S = 2.0


@click.command()
@click.option("-o", "--output", "form", type=click.Choice(["text", "json"]), default="text")
@click.option(
    "--unbooked",
    is_flag=True,
    help="Instead, list the pods that will lose sight of the cards once the guard is on.",
)
@sources.from_option
@settings_options(ClusterSettings)
def audit(form: str, unbooked: bool, files: tuple[str, ...], **flags: Any) -> None:
    """Check records, cards, kubelets, serve's ledger, quotas and the guard. Exit 1 on a finding."""
    from gpuctl.config.load import load
    from gpuctl.diagnose import audit_tenants as tenants
    from gpuctl.diagnose.audit import audit as compare
    from gpuctl.inputs.build import build
    from gpuctl.report.terminal import wrap

    if unbooked and files:
        raise click.UsageError("--unbooked reads the cluster itself; leave out --from")
    namespace = load(ClusterSettings, flags).namespace

    def look() -> "Audit":
        dump = sources.read(files, flags, ledger=True)
        if files:
            tenancy = tenants.tenancy_of(dump)
        else:
            tenancy = sources.on_cluster(
                flags, lambda client: tenants.read_tenancy(client, namespace, every_pod=unbooked)
            )
        result = compare(dump, snapshot := build(dump))
        if unbooked:
            result.findings = sorted(tenants.losing_sight(tenancy.pods, dump, snapshot))
            result.unchecked = []
        else:
            result.findings += sorted(tenants.escaped(tenancy.pods, dump, snapshot))
            result.findings += sorted(tenants.over_quota(tenancy.quotas, dump, snapshot))
        result.unchecked += dump.warnings + tenancy.unchecked
        return result

    result = look()
    if result.findings and not files and not unbooked:
        # A cluster's lists are not of one moment, so only what is found twice counts.
        time.sleep(_SECOND_LOOK_S)
        first, result = set(result.findings), look()
        result.findings = [finding for finding in result.findings if finding in first]
    if form == "json":
        output.show_json({"version": 1, "findings": result.findings, "unchecked": result.unchecked})
    else:
        lines = wrap(_headline(result, unbooked=unbooked))
        for each in result.findings:
            where = f"{each.check} on {each.node}" if each.node else each.check
            lines += wrap(f"{where}: {listed(each.pods, 20)}: {each.message}")
        output.show("\n".join(lines))
    output.warn([f"not checked: {what}" for what in result.unchecked])
    sys.exit(1 if result.findings else 0)


def _headline(result: "Audit", *, unbooked: bool) -> str:
    count = len(result.findings)
    if not unbooked:
        verdict = counted(count, "finding") if count else "No drift"
        return f"{verdict} among {counted(result.pods, 'GPU pod')}."
    if not count:
        return "No pod will lose sight of the cards."
    return (
        f"{counted(count, 'pod')} would be refused, or have the cards hidden, if made again under "
        f"the guard. To exempt a namespace, label it {SEE_GPUS_LABEL}=true."
    )
