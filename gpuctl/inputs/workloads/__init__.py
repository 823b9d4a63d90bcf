"""From the workloads in a dump to the pods that their controllers would make."""

from gpuctl.inputs.workloads.expansion import expand
from gpuctl.inputs.workloads.owners import controller_of, workload_of

__all__ = ["controller_of", "expand", "workload_of"]
