from benchmarks.faults import Run, fault_run


def test_a_short_fault_run_breaks_no_invariant(new_cluster):
    run = fault_run(new_cluster(kubelets=2), seed=1, pods=48, faults=len(Run.FAULTS))
    assert run.violations == set()
    assert len(run.struck) == len(Run.FAULTS)
    assert run.outcomes["Succeeded"] > run.outcomes.total() / 2
