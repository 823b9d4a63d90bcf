import pytest

from gpuctl.hardware.models import MODELS, find_model, mig_profile_name


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("Tesla-T4", "Tesla T4"),
        ("nvidia-tesla-t4", "Tesla T4"),
        ("V100M32", "Tesla V100-SXM2-32GB"),
        ("NVIDIA-A100-80GB-PCIe", "NVIDIA A100-SXM4-80GB"),
        ("a10", "NVIDIA A10"),
        ("H100", "NVIDIA H100 80GB HBM3"),
        ("NVIDIA-H100-NVL", "NVIDIA H100 NVL"),
        ("RTX4090", "NVIDIA GeForce RTX 4090"),
        *((model.name, model.name) for model in MODELS),
    ],
)
def test_a_model_is_found_however_it_is_spelled(spelling, name):
    assert find_model(spelling).name == name


@pytest.mark.parametrize("name", ["", "A100", "V100", "H20", "T4-32GB", "A30-MIG-1g.6gb"])
def test_an_unknown_or_ambiguous_model_is_not_guessed(name):
    assert find_model(name) is None


def test_a_size_settles_an_ambiguous_name():
    assert find_model("A100", 40536).name == "NVIDIA A100-SXM4-40GB"
    assert find_model("A100", 81920).name == "NVIDIA A100-SXM4-80GB"


@pytest.mark.parametrize(
    ("slices", "memory_mib", "total_mib", "name"),
    [
        (1, 4864, 40960, "1g.5gb"),
        (7, 81152, 81559, "7g.80gb"),
        (3, 71424, 143771, "3g.71gb"),  # 70.5, which `round` would make 70
        (1, 20992, 183359, "1g.23gb"),
        (2, 11968, 24576, "2g.12gb"),
    ],
)
def test_profile_names_follow_the_drivers_rule(slices, memory_mib, total_mib, name):
    assert mig_profile_name(slices, memory_mib, total_mib) == name
