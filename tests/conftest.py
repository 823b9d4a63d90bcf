import contextlib
import gc
import os

import freezegun
import pytest
from hypothesis import HealthCheck, settings

from tests.testbed import tools
from tests.testbed.cluster import Cluster

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Looking through the Kubernetes client would load its models, which choke on a fake datetime.
freezegun.configure(extend_ignore_list=["kubernetes"])


def pytest_configure():
    """No test, and no program that one starts, may find the user's cluster or settings."""
    for name in list(os.environ):
        if name.startswith(("GPUCTL_", "KUBERNETES_")) and not name.startswith("GPUCTL_TEST_"):
            del os.environ[name]
    os.environ["KUBECONFIG"] = "/nonexistent/kubeconfig"


def pytest_collection_finish():
    """Each full collection of garbage would walk every test and module."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left with one at the end."""
    first = [
        "installed",
        "dra",
        "dra_later",
        "handoff",
        "cards",
        "jobs",
        "written_claims",
        "upgrade",
        "platforms",
        "versions",
        "extender",
        "faults",
    ]
    places = {f"cluster/test_{name}": place for place, name in enumerate(first)}
    places["simulation/test_seeds"] = 0
    items.sort(key=lambda item: places.get(f"{item.path.parent.name}/{item.path.stem}", len(first)))


@pytest.fixture(scope="module")
def new_cluster(request):
    """``new_cluster(kubelets=N)`` starts a cluster that lasts until the end of the module.

    It has the feature gates that the module lists in `GATES`.
    """
    gates = getattr(request.module, "GATES", ())
    with contextlib.ExitStack() as stack:

        def start(kubelets=0, **options):
            if reason := tools.why_no_kubelets() if kubelets else tools.why_no_control_plane():
                pytest.skip(reason)
            return stack.enter_context(Cluster(kubelets, gates=gates, **options))

        yield start


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failed cluster test shows the end of each program's log."""
    report = yield
    if report.failed and report.when != "teardown":  # by then the logs may be gone
        clusters = [v for v in getattr(item, "funcargs", {}).values() if isinstance(v, Cluster)]
        for process in [each for cluster in clusters for each in cluster.processes][-6:]:
            report.sections.append((process.log_file.name, process.log[-3000:]))
    return report
