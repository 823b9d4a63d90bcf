"""Settings of `gpuctl serve`."""

from typing import Annotated

from msgspec import Meta

from gpuctl.config.common import ADDRESS
from gpuctl.config.tls import TlsSettings


class ServeSettings(TlsSettings, frozen=True, kw_only=True):
    listen: Annotated[
        str, Meta(pattern=ADDRESS, description="Loopback HOST:PORT of the extender.")
    ] = "127.0.0.1:8878"
    policy: Annotated[
        str, Meta(description="Placement policy for pods that name none; else the default one.")
    ] = ""
    hold_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="How long cards are held between filter and bind.")
    ] = 10.0
    preemption: Annotated[
        bool, Meta(description="Evict lower priorities when only fragmentation blocks a pod.")
    ] = True
    plan_ahead: Annotated[
        bool, Meta(description="In a burst on a large cluster, nominate nodes for queued pods.")
    ] = True
    replica_name: Annotated[
        str,
        Meta(
            description="Host name of the kube-scheduler beside this replica. If set, bind only "
            "while that scheduler holds the gpuctl-scheduler Lease; else this is the only replica. "
            "@hostname is this machine's."
        ),
    ] = ""
