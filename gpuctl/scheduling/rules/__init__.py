"""The one model of kube-scheduler's hard rules, and of the admission that comes before them.

It follows Kubernetes 1.34, and `tests/cluster/test_rules.py` compares it with the real programs.
Rules that depend on a node alone (selectors, taints, cordons) are in `core.model.constraints`.
"""

from gpuctl.scheduling.rules.catalog import KINDS, Kind
from gpuctl.scheduling.rules.rules import Rules
from gpuctl.scheduling.rules.verdict import Unknown, Verdict

__all__ = ["KINDS", "Kind", "Rules", "Unknown", "Verdict"]
