"""The two failures that a user is told about in one line, without a traceback."""


class InputError(ValueError):
    """Bad usage or bad input (exit code 2). The message names the object, the value and the fix."""


class RunError(RuntimeError):
    """The run broke, or what it needs is missing (exit code 1)."""
