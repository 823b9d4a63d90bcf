"""Settings of `gpuctl controller`."""

from typing import Annotated

from msgspec import Meta

from gpuctl.config.common import ServiceSettings


class ControllerSettings(ServiceSettings, frozen=True, kw_only=True):
    grace_seconds: Annotated[
        float,
        Meta(gt=0, le=86400, description="How long an agent may be silent before it is not Ready."),
    ] = 40.0
    leader_lease_seconds: Annotated[
        int, Meta(ge=1, le=3600, description="How long a standby waits for a silent controller.")
    ] = 15
