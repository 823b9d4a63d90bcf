"""Which cards a cloud's instance type has, from the providers' published sizes."""

import re

_AWS_SIZES = {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8, "metal": 8}
# By family: the model, the counts by size, and the count of any other size.
_AWS: dict[str, tuple[str, dict[str, int], int]] = {
    "g4dn": ("Tesla T4", _AWS_SIZES, 1),
    "g5": ("NVIDIA A10G", _AWS_SIZES, 1),
    "g6": ("NVIDIA L4", _AWS_SIZES, 1),
    "gr6": ("NVIDIA L4", {}, 1),
    "g6f": ("NVIDIA L4", {}, 1),
    "gr6f": ("NVIDIA L4", {}, 1),
    "g6e": ("NVIDIA L40S", _AWS_SIZES, 1),
    "p3": ("Tesla V100-SXM2-16GB", {"8xlarge": 4, "16xlarge": 8}, 1),
    "p3dn": ("Tesla V100-SXM2-32GB", {}, 8),
    "p4d": ("NVIDIA A100-SXM4-40GB", {}, 8),
    "p4de": ("NVIDIA A100-SXM4-80GB", {}, 8),
    "p5": ("NVIDIA H100 80GB HBM3", {"4xlarge": 1}, 8),
    "p5e": ("NVIDIA H200", {}, 8),
    "p5en": ("NVIDIA H200", {}, 8),
    "p6-b200": ("NVIDIA B200", {}, 8),
}
# A pattern whose group is a size; the model; the counts by size.
_SIZED: tuple[tuple[str, str, dict[int, int]], ...] = (
    (r"standard_nc(\d+)as_t4_v3", "Tesla T4", {4: 1, 8: 1, 16: 1, 64: 4}),
    (r"standard_nc(\d+)r?s_v3", "Tesla V100-PCIE-16GB", {6: 1, 12: 2, 24: 4}),
    (r"standard_nc(\d+)r?s_v2", "Tesla P100-PCIE-16GB", {6: 1, 12: 2, 24: 4}),
    (r"standard_nd(\d+)rs_v2", "Tesla V100-SXM2-32GB", {40: 8}),
    (r"standard_nc(\d+)ads_a100_v4", "NVIDIA A100 80GB PCIe", {24: 1, 48: 2, 96: 4}),
    (r"standard_nd(\d+)asr(?:_a100)?_v4", "NVIDIA A100-SXM4-40GB", {96: 8}),
    (r"standard_nd(\d+)amsr_a100_v4", "NVIDIA A100-SXM4-80GB", {96: 8}),
    (r"standard_nc(\d+)adi?s_h100_v5", "NVIDIA H100 NVL", {40: 1, 80: 2}),
    (r"standard_nd(\d+)isr?_h100_v5", "NVIDIA H100 80GB HBM3", {96: 8}),
    (r"standard_nd(\d+)isr?_h200_v5", "NVIDIA H200", {96: 8}),
    (r"standard_nv(\d+)adm?s_a10_v5", "NVIDIA A10", {6: 1, 12: 1, 18: 1, 36: 1, 72: 2}),
    (r"g2-standard-(\d+)", "NVIDIA L4", {4: 1, 8: 1, 12: 1, 16: 1, 32: 1, 24: 2, 48: 4, 96: 8}),
    (r"a2-(?:high|mega)gpu-(\d+)g", "NVIDIA A100-SXM4-40GB", {n: n for n in (1, 2, 4, 8, 16)}),
    (r"a2-ultragpu-(\d+)g", "NVIDIA A100-SXM4-80GB", {n: n for n in (1, 2, 4, 8)}),
    (r"a3-(?:high|mega|edge)gpu-(\d+)g", "NVIDIA H100 80GB HBM3", {n: n for n in (1, 2, 4, 8)}),
    (r"a3-ultragpu-(\d+)g", "NVIDIA H200", {8: 8}),
    (r"a4-highgpu-(\d+)g", "NVIDIA B200", {8: 8}),
)
_PARTS = {
    "g6f.large": 8,
    "g6f.xlarge": 8,
    "g6f.2xlarge": 4,
    "g6f.4xlarge": 2,
    "gr6f.4xlarge": 2,
    **{f"standard_nv{cpus}ads_a10_v5": 36 // cpus for cpus in (6, 12, 18)},
}


def part_of_card(instance_type: str) -> int:
    """How many machines of this type share one physical card, each as a vGPU. Usually 1."""
    return _PARTS.get(instance_type.casefold(), 1)


def cards_of_instance(instance_type: str) -> tuple[str, int] | None:
    """The model and how many, or None for a type that has none or is not known."""
    name = instance_type.casefold()
    family, _, size = name.partition(".")
    if size and family in _AWS:
        model, counts, usual = _AWS[family]
        return model, counts.get(size, usual)
    for pattern, model, by_size in _SIZED:
        if (
            (found := re.fullmatch(pattern, name))
            and len(found[1]) < 5
            and int(found[1]) in by_size
        ):
            return model, by_size[int(found[1])]
    return None
