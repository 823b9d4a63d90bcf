"""A limit on how long a search may run, counted in steps so that every run gives one answer."""

PLACEMENT_STEPS = 2_000
"""The default for one call of `place`, `find` or `rank`."""
PREEMPTION_STEPS = 4_000
"""The default for one call of `plan_preemption`."""


class WorkBudget:
    """The steps that a call has left, over all nodes. Pass one to several calls to bound them all.

    A step is roughly 10 microseconds of CPU. Only searches spend steps: a pod with one GPU
    container is placed even on a budget of none.
    """

    __slots__ = ("_whole", "ran_out", "steps_left")

    def __init__(self, steps: int = PLACEMENT_STEPS) -> None:
        self.steps_left = steps
        self.ran_out = False
        """Whether a search was cut short, so that an answer of "none" proves nothing."""
        self._whole: WorkBudget | None = None

    def spend(self, steps: int = 1) -> bool:
        """Pay for some work. If it returns False, the work must be left undone."""
        if steps > self.steps_left or (self._whole is not None and not self._whole.spend(steps)):
            self.give_up()
            return False
        self.steps_left -= steps
        return True

    def give_up(self) -> None:
        """Record that a search was left unfinished."""
        self.ran_out = True
        if self._whole is not None:
            self._whole.give_up()

    def part(self, steps: int) -> "WorkBudget":
        """A smaller budget that draws on this one, so that one hard node cannot use all of it."""
        part = WorkBudget(min(steps, self.steps_left))
        part._whole = self
        return part
