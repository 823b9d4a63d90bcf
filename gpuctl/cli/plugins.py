"""Policies from other packages."""

from gpuctl.errors import RunError

ENTRY_POINTS = "gpuctl.policies"


def load_policy_plugins() -> None:
    """Register each `Policy` class that an installed package lists under `gpuctl.policies`."""
    from importlib.metadata import entry_points

    from gpuctl.core.policies import register_policy

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            register_policy(entry.load())
        except Exception as error:  # someone else's code
            raise RunError(
                f"cannot load policy {entry.value}: {error}; mend or remove it"
            ) from error
