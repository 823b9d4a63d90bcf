"""Settings of `gpuctl agent`."""

from gpuctl.config.common import HeartbeatSettings


class AgentSettings(HeartbeatSettings, frozen=True, kw_only=True):
    pass
