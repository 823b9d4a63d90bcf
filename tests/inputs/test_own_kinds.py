"""A slip in one of gpuctl's own kinds must not drop a queue or a node's cards in silence."""

import pytest

from gpuctl.errors import InputError
from gpuctl.inputs.dump import read_dump


@pytest.mark.parametrize(
    ("kind", "meant"),
    [("GPUQUEUE", "GpuQueue"), ("GpuQeue", "GpuQueue"), ("GPUNode.", "GpuNode")],
)
def test_a_misspelt_kind_is_refused_with_the_right_one(tmp_path, kind, meant):
    path = tmp_path / "teams.yaml"
    path.write_text(f"apiVersion: gpuctl.io/v1alpha1\nkind: {kind}\nmetadata: {{name: a}}\n")
    with pytest.raises(InputError, match=f"teams.yaml.*there is no kind .*; write {meant}$"):
        read_dump([str(path)])
