"""The default policy."""

from gpuctl.core.policies.binpack import Binpack


class Lookahead(Binpack):
    name = "lookahead"
