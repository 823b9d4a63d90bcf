from tests.cluster.fault_run import Run, fault_run


def test_a_short_fault_run_breaks_no_promise(new_cluster):
    with fault_run(new_cluster(kubelets=2), seed=1) as run:
        run.churn(pod_count=45, fault_count=len(Run.FAULTS))
    assert run.violations == set()
    assert len(run.struck) == len(Run.FAULTS)
    assert run.outcomes["Succeeded"] > run.outcomes.total() / 2
