"""Fragmentation Gradient Descent."""

from gpuctl.core.policies.binpack import Binpack


class Fgd(Binpack):
    name = "fgd"
