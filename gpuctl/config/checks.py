"""What the programs refuse at start beyond the schema, for commands that only print settings.

Whether a file or a folder exists is left to the program, since it runs on another machine.
"""

from gpuctl.config.addresses import require_distinct, require_loopback, split_address
from gpuctl.config.agent import AgentSettings
from gpuctl.config.load import Flags, build
from gpuctl.config.schema import GROUPS
from gpuctl.config.serve import ServeSettings
from gpuctl.core.policies import make_policy
from gpuctl.hardware.machine import load_machine


def check_as_the_programs_would(values: Flags) -> None:
    """Raise the `InputError` that a program would, given these settings by key."""
    for group in GROUPS:
        build(group, values)
    serve, agent = build(ServeSettings, values), build(AgentSettings, values)
    if serve.policy:
        make_policy(serve.policy)
    require_loopback(serve.listen)
    addresses = {"listen": serve.listen, "metricsListen": serve.metrics_listen}
    with_tls = {"webhookListen": serve.webhook_listen, "usageListen": serve.usage_listen}
    for address in filter(None, with_tls.values()):
        split_address(address)
    require_distinct(addresses | (with_tls if serve.tls_secret or serve.tls_cert_file else {}))
    if agent.emulate:
        load_machine(agent.emulate)
