"""Choosing a config: enumerate, filter, and rank by a model of the time."""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

from jitkern.gemm.config import HALF_SHARED_BYTES, STEP_BYTES, Config, legal_configs
from jitkern.gemm.problem import Grouping, Load, Traits
from jitkern.runtime.device import Target
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.runtime.settings import logger


class Rates(NamedTuple):
    """Nanoseconds on an H100, fitted by `python -m benchmarks.fit_costs`. A line is 128 bytes, one row of a stage."""

    tensor_clock: float = 0.568
    shared_clock: float = 0.497
    scaled_factor: float = 1.1  # FP8 steps over 16-bit ones
    chain: float = 43.1  # from a warpgroup's FP8 wgmmas to its next, besides the promotion
    promotion: float = 0.157  # for each column
    column_promotion: float = 2.11  # more for each column that has its own scale
    least_step: float = 168
    latency: float = 1120  # of a load, shared by the stages in flight
    sm_line: float = 0.436  # through one SM
    l2_line: float = 0.0102
    multicast_line: float = 0.776  # of a plain line's cost in L2
    memory_line: float = 0.0388
    reread_line: float = 0.0173  # where weights come from memory to several blocks at once
    written_line: float = 0.0443
    tensor_energy: float = 0.392  # with the next two, the time that the power limit allows
    shared_energy: float = 0.0579
    l2_energy: float = 0.109
    epilogue_line: float = 7.22
    deferred_share: float = 0.671  # of the epilogue that stays exposed
    pingpong_share: float = 0.313
    cramped_factor: float = 1.43  # where a plain epilogue takes several rounds
    tile: float = 889
    launch: float = 1200
    crowded_launch: float = 645  # more where the next kernel's block cannot move in early
    pair: float = 359
    split: float = 406
    split_line: float = 11.4
    wide_cluster: float = 1.73  # slowdown where large clusters do not all fit the GPU's groups of SMs


RATES = Rates()


def rounded(size: int) -> int:
    """Run-time sizes are ranked in buckets, so that a new token count rarely needs a new ranking."""
    return round_up(
        max(size, 1),
        16 if size <= 128 else 32 if size <= 256 else 64 if size <= 1024 else max(128, 1 << size.bit_length() - 5),
    )


@lru_cache(maxsize=16384)
def choose(traits: Traits, load: Load, target: Target) -> Config:
    configs = target.narrow(legal_configs(traits, load, target.sms), traits, load)
    best = min(configs, key=lambda config: microseconds(traits, load, config, target.sms))
    logger.info("%s at %s: %s", target.selection.operation, load, best)
    return best


def microseconds(traits: Traits, load: Load, config: Config, sms: int, rates: Rates = RATES) -> float:
    """Each resource sets a time, and the slowest prevails, softly, since they never overlap perfectly."""
    swapped, split, scaled = config.family == "skinny", config.split, traits.a.granule > 0
    m, n, cluster_m, cluster_n = config.block_m, config.block_n, config.cluster_m, config.cluster_n
    cluster = cluster_m * cluster_n * split
    token_tile, weight_tile = (n * cluster_n, m * cluster_m) if swapped else (m * cluster_m, n * cluster_n)
    uneven = traits.grouping in _UNEVEN
    token_tiles = _mean_tiles(load.m, token_tile) if uneven else ceil(load.m / token_tile)
    patches = token_tiles * ceil(load.n / weight_tile) * load.groups
    clusters = sms // cluster
    waves = max(1, patches / clusters + 0.4) if uneven else ceil(patches / clusters)
    blocks = min(patches, clusters) * cluster
    depth_lines = ceil_div(load.k * traits.a.dtype.itemsize, STEP_BYTES)
    steps = ceil_div(depth_lines, split)

    # What one block loads and multiplies in a step. Tokens past the edge are not loaded.
    real = min(1, (load.m / token_tiles + 8) / token_tile)
    rows, columns = (m, n * real) if swapped else (m * real, n)
    if uneven and swapped:
        n = min(n, round_up(int(columns), 16))
    slabs = (m if swapped else min(m, rows + m / config.consumers / 2) if uneven else m) / 64
    tensor, shared = slabs * 2 * n, slabs * (64 + n) + rows + columns
    fetched = rows * (rates.multicast_line if cluster_n > 1 else 1) + columns * (
        rates.multicast_line if cluster_m > 1 else 1
    )
    compute, chain = max(tensor * rates.tensor_clock, shared * rates.shared_clock), rates.least_step
    if scaled:
        each_column = (traits.a if swapped else traits.b).granule == 1
        promotion = rates.promotion + each_column * rates.column_promotion * (1 + (traits.b.granule == 1))
        compute *= rates.scaled_factor
        chain = max(chain, m / 64 / config.consumers * (2 * n * rates.tensor_clock + rates.chain + n * promotion))
    feed = max((rows + columns) * rates.sm_line, fetched * blocks * rates.l2_line)
    step = (compute**6 + chain**6 + feed**6 + (rates.latency / (config.stages - 1)) ** 6) ** (1 / 6)

    tile_lines = m * n * traits.out_dtype.itemsize / 128
    ring_bytes = config.stages * (m + config.block_n) * STEP_BYTES
    if split > 1:
        exposed, last = 0.0, rates.split + m * n / 32 * (split - 1) / split * rates.split_line
    else:
        last = tile_lines * rates.epilogue_line
        cramped = ring_bytes + tile_lines * 128 > 2 * HALF_SHARED_BYTES
        share = {"deferred": rates.deferred_share, "pingpong": rates.pingpong_share}.get(config.schedule)
        exposed = last * (share or (rates.cramped_factor if cramped else 1) / 2) + rates.tile
    in_sm = waves * steps * step + (waves - 1) * exposed
    if cluster > 2 and blocks > sms - 2 * cluster:
        in_sm *= 1 + rates.wide_cluster

    weight_lines = load.groups * load.n * depth_lines
    memory = (weight_lines + load.groups * load.m * depth_lines) * rates.memory_line
    memory += weight_lines * (token_tiles > 1) * rates.reread_line
    memory += (
        load.groups * load.m * load.n * traits.out_dtype.itemsize / 128 * (1 + traits.accumulate) * rates.written_line
    )
    energy = tensor * rates.tensor_energy + shared * rates.shared_energy + fetched * rates.l2_energy
    power = patches * cluster * steps * energy / sms

    fixed = rates.launch + (ring_bytes > HALF_SHARED_BYTES) * rates.crowded_launch + (cluster > 1) * rates.pair
    return float((in_sm**8 + memory**8 + power**8) ** (1 / 8) + last + fixed) / 1000


_UNEVEN = (Grouping.offsets, Grouping.spans, Grouping.counts)


def _mean_tiles(rows: int, tile: int) -> float:
    """The tiles of a group, where sizes spread around the typical one."""
    return sum(ceil(rows * spread / tile) for spread in (0.74, 0.87, 1, 1.13, 1.26)) / 5
