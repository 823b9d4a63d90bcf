import pytest

from gpuctl.hardware.models import MODELS, estimated_mig_profiles, find_model, mig_profile_name

RTX_PRO = "NVIDIA RTX PRO 6000 Blackwell Server Edition"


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
        ("NVIDIA-GH200-120GB", "NVIDIA GH200 480GB"),
        ("GH200 144GB", "NVIDIA GH200 144G HBM3e"),
        ("NVIDIA-H20-3e", "NVIDIA H20-3e"),
        ("NVIDIA-H800-PCIe", "NVIDIA H800"),
        ("NVIDIA-A800-80GB-PCIe", "NVIDIA A800-SXM4-80GB"),
        ("nvidia-rtx-pro-6000", RTX_PRO),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", RTX_PRO),
        *((model.name, model.name) for model in MODELS),
    ],
)
def test_a_model_is_found_however_it_is_spelled(spelling, name):
    assert find_model(spelling).name == name


@pytest.mark.parametrize(
    "name",
    ["", "A100", "V100", "GH200", "T4-32GB", "A30-MIG-1g.6gb", "NVIDIA RTX 6000 Ada Generation"],
)
def test_an_unknown_or_ambiguous_model_is_not_guessed(name):
    assert find_model(name) is None


@pytest.mark.parametrize(
    "name",
    ["NVIDIA A10-4Q", "NVIDIA-L40S-12Q", "GRID T4-1B4", "NVIDIA H100-1-10CME", "NVIDIA A40-8A"],
)
def test_a_vgpu_is_not_taken_for_its_card(name):
    assert find_model(name) is None


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("H100 NVL", "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb 7g.94gb"),
        ("H20", "1g.12gb 1g.24gb 2g.24gb 3g.48gb 4g.48gb 7g.96gb"),
        ("GH200 144G", "1g.18gb 1g.36gb 2g.36gb 3g.72gb 4g.72gb 7g.144gb"),
        ("GB200", "1g.23gb 1g.47gb 2g.47gb 3g.93gb 4g.93gb 7g.186gb"),
        ("B300", "1g.34gb 1g.67gb 2g.67gb 3g.135gb 4g.135gb 7g.269gb"),
        ("RTX PRO 6000", "1g.24gb 2g.48gb 4g.96gb"),
    ],
)
def test_a_models_profiles_have_the_drivers_names(model, names):
    profiles = find_model(model).mig_profiles
    assert [each.name for each in profiles if each.name.endswith("gb")] == names.split()


@pytest.mark.parametrize(
    "model", [each for each in MODELS if len(each.mig_profiles) == 7], ids=lambda each: each.name
)
def test_an_estimate_has_the_real_names_and_never_more_memory(model):
    for guess, real in zip(
        estimated_mig_profiles(model.total_mib), model.mig_profiles, strict=True
    ):
        assert (guess.name, guess.starts, guess.size) == (real.name, real.starts, real.size)
        assert 0.85 * real.memory_mib < guess.memory_mib <= real.memory_mib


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
