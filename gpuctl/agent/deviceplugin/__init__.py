"""The kubelet's device plugin API, as a front end to `gpuctl.agent.devices`."""
