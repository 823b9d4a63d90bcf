"""Card models: their memory and the MIG slices that they can make.

Sizes move by a few hundred MiB between drivers, so whatever comes from here is an estimate. Totals
are those that ``nvidia-smi`` prints, and slice sizes those of ``nvidia-smi mig -lgip``.
"""

import functools
import re

from msgspec import Struct

from gpuctl.core.model.inventory import MigProfile


class CardModel(Struct, frozen=True):
    """One kind of card."""

    name: str
    """As NVML spells it."""
    chip: str
    """The word that every spelling of this model contains."""
    total_mib: int
    reserved_mib: int
    mig_profiles: tuple[MigProfile, ...] = ()
    variant: str = ""
    """A word that tells it from the usual card with this chip."""

    @property
    def usable_mib(self) -> int:
        return self.total_mib - self.reserved_mib


def mig_profile_name(compute_slices: int, memory_mib: int, card_total_mib: int) -> str:
    """The driver's naming rule: eighths of the card's whole GiB, rounded half up."""
    eighths = min(-(-8 * memory_mib // card_total_mib), 8)
    card_gib = -(-card_total_mib // 1024)
    return f"{compute_slices}g.{(eighths * card_gib + 4) // 8}gb"


def _seven_way(total_mib: int, *sizes_mib: int) -> tuple[MigProfile, ...]:
    """The layout that the A100 and its successors share. Sizes: 1g, wide 1g, 2g, 3g, 4g, 7g."""
    layout = (  # compute slices, memory slices, starts
        (1, 1, (0, 1, 2, 3, 4, 5, 6)),
        (1, 2, (0, 2, 4, 6)),
        (2, 2, (0, 2, 4)),
        (3, 4, (0, 4)),
        (4, 4, (0,)),
        (7, 8, (0,)),
    )
    first, *rest = (
        MigProfile(mig_profile_name(g, mib, total_mib), mib, g, size, starts, len(starts))
        for (g, size, starts), mib in zip(layout, sizes_mib, strict=True)
    )
    return (first, MigProfile(f"{first.name}+me", first.memory_mib, 1, 1, first.starts, 1), *rest)


def estimated_mig_profiles(total_mib: int) -> tuple[MigProfile, ...]:
    """The profiles of a seven-slice card whose slice sizes are not in the table.

    Names and places follow the driver's rules. Sizes are a little under the fractions of the card
    that measured models have, so that what fits one of these fits the real slice.
    """
    percents = (10.5, 22.5, 22.5, 48, 48, 97)
    return _seven_way(total_mib, *(int(total_mib * p / 100) // 64 * 64 for p in percents))


def _rtx_pro_6000() -> tuple[MigProfile, ...]:
    """That card's MIG profiles: four compute slices over twelve memory slices."""
    layout = (  # name, MiB, compute slices, and each suffix with its greatest number
        ("1g.24gb", 24192, 1, {"": 4, "+me": 1, "+gfx": 4, "+me.all": 1, "-me": 4}),
        ("2g.48gb", 48512, 2, {"": 2, "+gfx": 2, "+me.all": 1, "-me": 2}),
        ("4g.96gb", 97216, 4, {"": 1, "+gfx": 1}),
    )
    return tuple(
        MigProfile(name + suffix, mib, g, 3 * g, tuple(range(0, 12, 3 * g)), most)
        for name, mib, g, suffixes in layout
        for suffix, most in suffixes.items()
    )


_A30 = (
    MigProfile("1g.6gb", 5952, 1, 1, (0, 1, 2, 3), 4),
    MigProfile("1g.6gb+me", 5952, 1, 1, (0, 1, 2, 3), 1),
    MigProfile("2g.12gb", 11968, 2, 2, (0, 2), 2),
    MigProfile("2g.12gb+me", 11968, 2, 2, (0, 2), 1),
    MigProfile("4g.24gb", 24000, 4, 4, (0,), 1),
)
_A100_40 = _seven_way(40960, 4864, 9856, 9856, 19968, 19968, 40192)
_A100_80 = _seven_way(81920, 9728, 19968, 19968, 40192, 40192, 80640)
_H100 = _seven_way(81559, 9984, 20096, 20096, 40448, 40448, 81152)
_H200 = _seven_way(143771, 16384, 33024, 33280, 71424, 71168, 142848)
_B200 = _seven_way(183359, 20992, 45312, 45312, 91648, 91648, 182528)
# https://github.com/NVIDIA/gpu-operator/pull/900
_H100_NVL = _seven_way(95830, 11008, 22144, 22144, 47488, 47488, 95330)
_HOPPER_96 = _seven_way(97871, 11264, 23552, 23552, 47616, 47616, 95232)  # measured on a GH200
# https://github.com/NVIDIA/mig-parted/issues/227
_GB200 = _seven_way(189471, 22528, 46592, 46592, 93696, 93696, 188416)
_B300 = _seven_way(275040, 31232, 68096, 68096, 136704, 136704, 274432)

MODELS = (
    CardModel("Tesla T4", "t4", 15360, 388),
    CardModel("Tesla P100-PCIE-16GB", "p100", 16384, 108),
    CardModel("Tesla V100-SXM2-16GB", "v100", 16384, 240),
    CardModel("Tesla V100-SXM2-32GB", "v100", 32768, 274),
    CardModel("NVIDIA A10", "a10", 23028, 512),
    CardModel("NVIDIA A10G", "a10g", 23028, 512),
    CardModel("NVIDIA A30", "a30", 24576, 412, _A30),
    CardModel("NVIDIA A40", "a40", 46068, 578),
    CardModel("NVIDIA A100-SXM4-40GB", "a100", 40960, 620, _A100_40),
    CardModel("NVIDIA A100-SXM4-80GB", "a100", 81920, 820, _A100_80),
    CardModel("NVIDIA L4", "l4", 23034, 512),
    CardModel("NVIDIA L40", "l40", 46068, 609),
    CardModel("NVIDIA L40S", "l40s", 46068, 609),
    CardModel("NVIDIA H100 80GB HBM3", "h100", 81559, 479, _H100),
    CardModel("NVIDIA H100 NVL", "h100", 95830, 500, _H100_NVL, variant="nvl"),
    CardModel("NVIDIA H200", "h200", 143771, 614, _H200),
    CardModel("NVIDIA B200", "b200", 183359, 735, _B200),
    CardModel("NVIDIA GB200", "gb200", 189471, 738, _GB200),
    CardModel("NVIDIA B300 SXM6 AC", "b300", 275040, 926, _B300),
    CardModel("NVIDIA GB300", "gb300", 284208, 1072, estimated_mig_profiles(284208)),
    CardModel("NVIDIA GH200 480GB", "gh200", 97871, 1103, _HOPPER_96),
    CardModel(
        "NVIDIA RTX PRO 6000 Blackwell Server Edition", "pro6000", 97887, 636, _rtx_pro_6000()
    ),
    # These take their reserves, and any measured slices, from the sibling with the same memory.
    CardModel("NVIDIA GH200 144G HBM3e", "gh200", 146831, 1103, estimated_mig_profiles(146831)),
    CardModel("NVIDIA A800-PCIE-40GB", "a800", 40960, 620, _A100_40),
    CardModel("NVIDIA A800-SXM4-80GB", "a800", 81920, 820, _A100_80),
    CardModel("NVIDIA H800", "h800", 81559, 479, _H100),
    CardModel("NVIDIA H800 NVL", "h800", 95830, 500, _H100_NVL, variant="nvl"),
    CardModel("NVIDIA H20", "h20", 97871, 1103, _HOPPER_96),
    CardModel("NVIDIA H20-3e", "h20", 143771, 614, _H200, variant="3e"),
    CardModel("NVIDIA GeForce RTX 3090", "3090", 24576, 322),
    CardModel("NVIDIA GeForce RTX 4090", "4090", 24564, 354),
)

# The size in a name is rounded, and tools report a card with or without its reserve.
_SIZE_TOLERANCE = 0.08
# A vGPU type ends in its size and series, as in A10-4Q or H100-1-10CME.
_VGPU_TYPE = re.compile(r"\d{1,3}([abq]|b4|c(me)?)")
_RESPELLINGS = (
    (r"(?<=\d)m(\d\d)\b", r" \1gb"),  # V100M32
    (r"\b(rtx|tesla)(?=\w)", r"\1 "),
    (r"pro[ _-]?(server[ _-])?6000", " pro6000"),  # an RTX 6000 is another card
    (r"(?<=gh200)[ _-](120|480)gb", " 96gb"),  # these sizes are the CPU's memory
)


def models_named(name: str) -> list[CardModel]:
    """Every model that `name` could mean, as NVML, a node label, a cloud or a trace spells it."""
    spelled = name.casefold()
    for pattern, replacement in _RESPELLINGS:
        spelled = re.sub(pattern, replacement, spelled)
    words = re.findall(r"[a-z0-9]+", spelled)
    if "mig" in words or any(map(_VGPU_TYPE.fullmatch, words)):  # only a part of a card
        return []
    found = [model for model in MODELS if model.chip in words]
    found = [m for m in found if m.variant in words] or [m for m in found if not m.variant]
    for word in words:
        if size := re.fullmatch(r"(\d{2,3})gi?b?", word):
            found = [model for model in found if _near(model, int(size[1]) * 1024)]
    return found


@functools.lru_cache(maxsize=1024)
def find_model(name: str, total_mib: int | None = None) -> CardModel | None:
    """The one model that fits, or None: a bare ``A100`` needs `total_mib` to tell 40 from 80."""
    found = [m for m in models_named(name) if total_mib is None or _near(m, total_mib)]
    return found[0] if len(found) == 1 else None


def _near(model: CardModel, total_mib: int) -> bool:
    return abs(model.total_mib - total_mib) <= _SIZE_TOLERANCE * total_mib
