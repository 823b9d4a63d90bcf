"""Waiting for a condition. The limit guards against hangs; it is never what a test checks."""

import time


def eventually(check, what="", limit_s=120, every_s=0.1):
    """Poll until `check()` returns something true, and return that.

    A failed `assert` inside `check` counts as "not yet", and is raised if time runs out.
    """
    deadline = time.monotonic() + limit_s
    while True:
        try:
            result = check()
            assert result, f"gave up waiting for {what or check}: still {result!r}"
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(every_s)
