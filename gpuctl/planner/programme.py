"""A linear programme that grows, solved by HiGHS. It minimises, and is the same on every run."""

import math
from collections.abc import Iterable, Mapping

import highspy
import numpy as np
from numpy.typing import NDArray

from gpuctl.core.ledger.arrays import Floats, Ints
from gpuctl.core.model.budget import WorkBudget

_PRIMAL_SIMPLEX = 4
_ENTRIES_A_STEP = 4000  # of the matrix, in one iteration


class Programme:
    def __init__(self, budget: WorkBudget) -> None:
        self._budget, self._highs = budget, highspy.Highs()  # type: ignore[no-untyped-call]
        self._entries = self.rows = self.columns = 0
        self.values: Floats = np.zeros(0)
        self.duals: Floats = np.zeros(0)
        self.cost = math.inf
        self._set(output_flag=False, threads=1)

    def _set(self, **options: bool | float | str) -> None:
        for name, value in options.items():
            self._highs.setOptionValue(name, value)

    def row(
        self, least: float = -math.inf, most: float = math.inf, terms: Mapping[int, float] = {}
    ) -> int:
        self._highs.addRow(least, most, *self._sparse(terms))
        self.rows += 1
        return self.rows - 1

    def column(
        self, cost: float, terms: Mapping[int, float], least: float = 0, most: float = math.inf
    ) -> int:
        self._highs.addCol(cost, least, most, *self._sparse(terms))
        self.columns += 1
        return self.columns - 1

    def _sparse(self, terms: Mapping[int, float]) -> tuple[int, NDArray[np.int32], Floats]:
        self._entries += len(terms)
        return len(terms), np.fromiter(terms, np.int32), np.fromiter(terms.values(), float)

    def solve(self, *, only_grown: bool = False) -> bool:
        """Whether an optimum was found. `only_grown`: only columns were added since the last."""
        self._set(simplex_strategy=_PRIMAL_SIMPLEX if only_grown else 1)
        self._highs.run()
        info = self._highs.getInfo()
        self._pay(info.simplex_iteration_count)
        if self._highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return False
        solution = self._highs.getSolution()
        self.values, self.duals = np.array(solution.col_value), np.array(solution.row_dual)
        self.cost = info.objective_function_value
        return True

    @property
    def is_infeasible(self) -> bool:
        return self._highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible

    def solve_whole(self, columns: Iterable[int], most_nodes: int) -> float:
        """Search with these columns whole. Returns the bound that the search proved.

        `values` and `cost` are those of the best solution; `cost` is infinite if none was found.
        """
        whole: Ints = np.fromiter(columns, np.int64)
        for column in whole.tolist():
            self._highs.changeColIntegrality(column, highspy.HighsVarType.kInteger)
        self._set(mip_max_nodes=most_nodes, mip_rel_gap=1e-4, simplex_strategy=1)
        self._highs.run()
        info = self._highs.getInfo()
        self._pay(info.simplex_iteration_count)
        found = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
        self.values = np.array(self._highs.getSolution().col_value)
        self.cost = info.objective_function_value if found else math.inf
        return math.inf if self.is_infeasible else float(info.mip_dual_bound)

    def _pay(self, iterations: int) -> None:
        steps = (iterations + 20) * (2 + self._entries // _ENTRIES_A_STEP)
        if not self._budget.spend(steps):
            self._budget.spend(self._budget.steps_left)
