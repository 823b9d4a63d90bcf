"""What the default policy has learnt: the price of each state that a card or a node can be in.

All amounts of GPU are in levels, 200 to a card. `docs/packing.rst` has what each term is worth.
"""

from collections.abc import Generator, Mapping, Sequence

import numpy as np
from msgspec import Struct

from gpuctl.core.ledger import arrays as fields
from gpuctl.core.ledger.arrays import EMPTY_LEVEL, Floats, Ints, Table
from gpuctl.core.ledger.card_fit import Kind
from gpuctl.core.model.inventory import UNLIMITED
from gpuctl.core.model.request import Ask, CardFilter, HostNeeds, Shape
from gpuctl.core.policies import usable
from gpuctl.core.policies.demand import Demand
from gpuctl.core.policies.lookahead import cutting_stock, host_leftover

CPU_STEPS = 1024

_MOST_CARD_SIZES = 6
_MOST_NODE_TYPES = 32
_LARGE_NODE_CARDS = 4
_MOST_NO_GPU_SHARE = 1 / 3
_LEAST_FREE_SHARE = 0.1


class Weights(Struct, frozen=True):
    waste: float = 1.0
    """Room on a card that the sizes seen cannot fill."""
    cpu: float = 0.1
    memory: float = 0.05
    """GPU that a node would be left with when it runs out of CPU, or of memory."""
    urgency_power: float = 0.67
    """How those two grow as the cluster fills, and fewer pods are left to even a node out."""
    scarcity: float = 0.0001
    """GPU that a shape could use, the more so the less of the cluster it can use."""
    groups: float = 0.004
    """The same for pods of several cards, which a single share can shut out."""
    unseen: float = 0.05
    """How many pods are assumed to have wanted each type of large node whole, unseen."""
    cpu_blocks: float = 0.08
    """CPU that is still in pieces large enough for the pods that need no GPU."""
    tightness: float = 0.03
    """Room left on the chosen card."""
    scarcity_in_mib: float = 0.3
    tightness_in_mib: float = 0.3
    """For pods that ask in MiB, to which not all cards are alike, these replace their namesakes."""
    scarcity_power: float = 1.8
    no_gpu_pods: float = 0.6
    """How much pods without a GPU count in filling a node, since they can go elsewhere."""
    stop_chance: float = 0.015


class Sizes(Struct):
    """What follows from the sizes of pods alone, and so changes slowly."""

    worth: dict[int, Floats]
    """By a card's MiB, then by level."""
    leftover: Floats
    """`host_leftover.bilinear_cells` for CPU and then for memory, weighted."""
    gpu_step: float
    host_steps: Floats
    cpu_blocks: Floats
    mean_card_mib: float


class Forecast(Struct):
    sizes: Sizes
    demand: Demand
    weights: Floats
    """Of each shape's usable GPU."""
    cpu_steps: Ints
    leftover: Floats
    """That of `sizes`, weighted by how full the cluster is."""


def learn_sizes(
    counts: Mapping[Shape, float], table: Table, weights: Weights
) -> Generator[None, None, Sizes]:
    kinds = list(table.kinds.values)
    populations = np.bincount(table.cards[:, fields.KIND].ravel(), minlength=len(kinds))
    hosts = table.hosts[table.cards[:, fields.KIND, 0] > 0][:, [fields.CPU, fields.BYTES]]
    width = table.cards.shape[2]
    demand = Demand(counts)
    by_size: dict[int, Ints] = {}
    cards_of: dict[int, int] = {}
    for number in np.argsort(-populations, kind="stable").tolist():
        yield
        size_mib, levels = kinds[number].memory_mib, demand.levels(kinds[number])
        if levels.any() and (size_mib in by_size or len(by_size) < _MOST_CARD_SIZES):
            by_size[size_mib] = np.maximum(by_size.get(size_mib, 0), levels)
            cards_of[size_mib] = cards_of.get(size_mib, 0) + int(populations[number])

    worth, solved = {}, {}
    taken, takers = np.zeros(len(demand.share)), np.zeros(len(demand.share))
    alike = np.max([np.zeros_like(demand.cards), *by_size.values()], axis=0)
    for size_mib, own in by_size.items():
        # Where the card's size makes no difference to any pod, all sizes share one solution.
        levels = alike if ((own == alike) | (own == 0)).all() else own
        if (key := levels.tobytes()) not in solved:
            arrivals = np.bincount(levels, demand.share * demand.cards, usable.LEVELS).astype(float)
            solved[key] = yield from cutting_stock.worth_by_level(arrivals)
        worth[size_mib], prices = solved[key]
        taken += cards_of[size_mib] * prices[own] * demand.cards
        takers += cards_of[size_mib] * (own > 0)

    gpu_step = width * EMPTY_LEVEL / host_leftover.GPU_STEPS
    largest = np.where(hosts < UNLIMITED, hosts, 0).max(axis=0, initial=0)
    host_steps = np.maximum(largest, 1) / host_leftover.HOST_STEPS
    chances = demand.share * np.where(demand.cards > 0, takers > 0, weights.no_gpu_pods)
    cells = []
    for needs, step, known, weight in zip(
        (demand.cpu_milli, demand.memory_bytes),
        host_steps,
        largest,
        (weights.cpu, weights.memory),
        strict=True,
    ):
        gpu = taken / np.maximum(takers, 1) / gpu_step
        host = needs / step if known else np.zeros(needs.shape)
        left = yield from host_leftover.expected_leftover(gpu, host, chances, weights.stop_chance)
        cells.append(host_leftover.bilinear_cells(left * gpu_step * weight))

    levels_per_milli = (
        populations[1:].sum() * EMPTY_LEVEL / max(hosts[:, 0].sum(dtype=np.float64), 1)
    )
    blocks = _cpu_blocks(demand, float(largest[0])) * levels_per_milli * weights.cpu_blocks
    mean_card_mib = (
        populations @ [kind.memory_mib for kind in kinds] / max(populations[1:].sum(), 1)
    )
    leftover, steps = np.concatenate(cells, axis=1), host_steps[:, None, None]
    return Sizes(worth, leftover, gpu_step, steps, blocks, float(mean_card_mib))


# NumPy takes longer to convert a plain number than to apply it to a few nodes.
_LAST_COLUMN = np.array(host_leftover.HOST_STEPS - 1e-6)
_LAST_ROW = np.array(host_leftover.GPU_STEPS - 1e-6)
_ROW_CELLS = np.array(float(host_leftover.HOST_STEPS))
_GRID_CELLS = np.array(float(host_leftover.GPU_STEPS * host_leftover.HOST_STEPS))
_BLOCKS_PER_COLUMN = np.array(CPU_STEPS / host_leftover.HOST_STEPS)
_ROUNDING, _NOTHING = np.array(1e-3), np.array(0.0)


def host_costs(learnt: Forecast, gpu: Floats, free: Ints) -> Floats:
    """The terms for CPU and memory, of nodes with that much GPU and `free` of each of the two."""
    sizes = learnt.sizes
    across = np.minimum(free / sizes.host_steps, _LAST_COLUMN)
    blocks = sizes.cpu_blocks.take((across[0] * _BLOCKS_PER_COLUMN + _ROUNDING).astype(np.int64))
    down = np.minimum(np.maximum(gpu / sizes.gpu_step, _NOTHING), _LAST_ROW)
    row, column = np.floor(down), np.floor(across)
    down -= row
    across -= column
    column += row * _ROW_CELLS
    column[1] += _GRID_CELLS
    cells = learnt.leftover.take(column.astype(np.int64), 1)
    edges = cells[:2] + cells[2:] * down
    leftover = edges[0] + edges[1] * across
    costs: Floats = leftover[0] + leftover[1] - blocks
    return costs


def _cpu_blocks(demand: Demand, largest_milli: float) -> Floats:
    """By step of free CPU, how much of it the average pod without a GPU could fill."""
    wanted = (demand.cards == 0) & (demand.cpu_milli > 0)
    sizes, inverse = np.unique(demand.cpu_milli[wanted], return_inverse=True)
    shares = np.bincount(inverse, demand.share[wanted]) / (demand.share[wanted].sum() or 1)
    commonest = np.argsort(-shares, kind="stable")[:32]
    free = np.arange(CPU_STEPS + 1)[:, None] * (largest_milli / CPU_STEPS)
    blocks: Floats = (free // sizes[commonest] * sizes[commonest]) @ shares[commonest]
    # It takes many such pods for one of them to miss the room that another has left.
    return blocks * min(float(demand.share[wanted].sum()), _MOST_NO_GPU_SHARE) ** 2


def learn_scarcity(
    counts: Mapping[Shape, float], table: Table, sizes: Sizes, weights: Weights
) -> Generator[None, None, Forecast]:
    unseen = dict.fromkeys(_whole_nodes(table), weights.unseen)
    yield
    demand = Demand(unseen | dict(counts))
    kinds: Sequence[Kind] = ()
    while len(kinds) < len(table.kinds.values):  # a node of a new kind may arrive meanwhile
        kinds = table.kinds.values[: len(kinds) + 1]
        demand.levels(kinds[-1])
        yield
    kinds, steps = table.kinds.values, usable.cpu_steps(demand)
    levels = np.stack([demand.levels(kind) for kind in kinds])
    asked = (
        demand.share * demand.cards * levels.sum(axis=0) / np.maximum((levels > 0).sum(axis=0), 1)
    )
    free = table.cards[:, fields.LEVEL].sum()
    rarity = (free + 1) / (usable.supply(demand, steps, table, kinds) + EMPTY_LEVEL)
    asked /= asked.sum() or 1
    grouped = demand.cards > 1
    # Room kept for groups is a safety stock, which grows with the root of the demand for it.
    rates = np.where(demand.in_mib, weights.scarcity_in_mib, weights.scarcity)
    rates += grouped * weights.groups / np.sqrt(asked[grouped].sum() or 1)
    of_shapes = rates * asked * np.minimum(rarity**weights.scarcity_power, 1e4)
    free_share = free / max(table.hosts[:, fields.CARDS].sum() * EMPTY_LEVEL, 1)
    urgency = (2 * max(free_share, _LEAST_FREE_SHARE)) ** -weights.urgency_power
    return Forecast(sizes, demand, of_shapes, steps, sizes.leftover * urgency)


def _whole_nodes(table: Table) -> list[Shape]:
    """For each common type of large node, a pod that needs nearly all of one."""
    cards = table.hosts[:, fields.CARDS]
    large = cards >= _LARGE_NODE_CARDS
    columns = (cards, table.cards[:, fields.KIND, 0], table.hosts[:, fields.CPU])
    types: dict[tuple[int, ...], int] = {}
    for each in zip(*(column[large].tolist() for column in columns), strict=True):
        types[each] = types.get(each, 0) + 1
    return [
        Shape(
            asks=(Ask(count=count),),
            cards=CardFilter(models=(table.kinds.values[kind].model,), matching="exact"),
            host=HostNeeds(cpu_milli * 9 // 10 if cpu_milli < UNLIMITED else 0),
        )
        for count, kind, cpu_milli in sorted(types, key=lambda each: -types[each])[
            :_MOST_NODE_TYPES
        ]
    ]
