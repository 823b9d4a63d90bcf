"""Settings of `gpuctl serve`."""

from typing import Annotated, Any

from msgspec import Meta

from gpuctl.config.common import ADDRESS
from gpuctl.config.tls import TlsSettings


class ServeSettings(TlsSettings, frozen=True, kw_only=True):
    listen: Annotated[
        str, Meta(pattern=ADDRESS, description="Loopback HOST:PORT of the extender.")
    ] = "127.0.0.1:8878"
    policy: Annotated[
        str,
        Meta(description="Policy for pods that name none; else lookahead, or binpack with pools."),
    ] = ""
    hold_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="How long cards are held between filter and bind.")
    ] = 10.0
    preemption: Annotated[
        bool, Meta(description="Evict lower priorities when only fragmentation blocks a pod.")
    ] = True
    direct: Annotated[
        bool, Meta(description="Bind the pods that it fully understands without kube-scheduler.")
    ] = True
    recreate_pods: Annotated[
        bool,
        Meta(description="Make a pod with no owner again if another scheduler took its CPU first."),
    ] = True
    gate_after_pods: Annotated[
        int,
        Meta(
            ge=0,
            le=1_000_000,
            description="Behind so many waiting pods, gate a new one that fits nowhere until it "
            "does. 0 gates none.",
        ),
    ] = 100
    fair_share_half_life_seconds: Annotated[
        float,
        Meta(
            ge=0,
            le=366 * 86400,
            description="How fast a queue's past use stops counting. 0 keeps no history.",
        ),
    ] = 86400.0
    replica_name: Annotated[
        str,
        Meta(
            description="Host name of the kube-scheduler beside this replica. If set, bind only "
            "while that scheduler holds the gpuctl-scheduler Lease; else this is the only replica. "
            "@hostname is this machine's."
        ),
    ] = ""
    pools: Annotated[
        tuple[dict[str, Any], ...],
        Meta(
            description="Node pools that an autoscaler can grow, in order of preference: "
            "[{name, nodeSelector, tolerations, machine, maxNodes}]."
        ),
    ] = ()
    scale_up_timeout_seconds: Annotated[
        float, Meta(ge=1, le=86400, description="When a pool that delivers no node is backed off.")
    ] = 1200.0
    placeholder_image: Annotated[
        str, Meta(min_length=1, description="The image of placeholder pods, which only sleep.")
    ] = "registry.k8s.io/pause:3.10"
    ready_for_autoscaler: Annotated[
        bool,
        Meta(description="Make a cloud's nodes look ready to Cluster Autoscaler, as pools do."),
    ] = True
    consolidate: Annotated[
        bool, Meta(description="Move pods when that empties a node, or lets a waiting pod fit.")
    ] = False
    max_disruptions_per_hour: Annotated[
        int, Meta(ge=1, le=10000, description="The most pods that consolidate moves in an hour.")
    ] = 60

    @property
    def chosen_policy(self) -> str:
        """Blank for the default. Where nodes are bought and given back, full nodes matter most."""
        return self.policy or ("binpack" if self.pools else "")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pools:
            from gpuctl.objects.pools import read_pools  # slow to load, and `--help` needs none

            read_pools(self.pools)
