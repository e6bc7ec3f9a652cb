"""Choosing a config: enumerate, filter, and rank by a model of the time."""

from functools import lru_cache
from math import ceil, gcd
from typing import NamedTuple

from jitkern.gemm.config import Config
from jitkern.gemm.enumeration import legal_configs
from jitkern.gemm.problem import Grouping, Load, Traits
from jitkern.gemm.resources import HALF_SHARED_BYTES, STEP_BYTES, operand_extents, reads_old, strip
from jitkern.runtime.device import H100_SMS, Target
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.runtime.kernel import MAX_SHARED_BYTES
from jitkern.runtime.settings import logger


class Rates(NamedTuple):
    """Nanoseconds on an H100, fitted by `python -m benchmarks.fit_costs`. A line is 128 bytes, one row of a stage."""

    tensor_clock: float = 0.54
    shared_clock: float = 0.484
    least_step: float = 159
    latency: float = 1190  # of a load, shared by the stages in flight
    sm_line: float = 0.357  # into one SM
    l2_line: float = 0.0109
    multicast_line: float = 0.887  # of a plain line's cost in L2
    merged_share: float = 0.372  # of L2's lines, where a single wave's blocks start in order

    split_share: float = 1.5  # and where neighbours work on different parts of K
    box: float = 80  # to issue one, of which an operand contiguous along M or N needs one for each panel

    scaled_factor: float = 1.03  # an FP8 step over a 16-bit one
    overlapped_factor: float = 0.964
    column_scales: float = 1.36  # shared-memory clocks for each column that has a scale of its own
    segment: float = 6.31  # for each scale that a tile's columns need
    chain: float = 109  # from a warpgroup's FP8 wgmmas to its next, besides the promotion
    promotion: float = 0.369  # for each column
    overlapped_share: float = 0.0939  # of the promotion that stays exposed

    epilogue_line: float = 5.3
    wide_float32: float = 2.14  # bank conflicts
    deferred_share: float = 0.25  # of the epilogue that stays exposed
    pingpong_share: float = 0.15
    plain_share: float = 0.45
    cramped_share: float = 0.6  # where it takes several rounds
    old_values: float = 3000  # loading them into registers
    tile: float = 677
    uneven_waves: float = 0.55
    sliver: float = 0.306  # a group's last rows wait on whole tiles of weights
    split: float = 238
    split_line: float = 10

    memory_line: float = 0.0408
    reread_line: float = 0.0202  # more for a line that several clusters read
    written_line: float = 0.0296
    add: float = 4.02  # an accumulated line over a written one
    add_by_threads: float = 3.2
    idle_share: float = 0.246  # of memory's time, lost in proportion to idle SMs
    stall_share: float = 0.0354  # and to exposed epilogues
    crowding: float = 1.09  # the next kernel's blocks pair up on the SMs that finish first

    tensor_energy: float = 0.504  # with the next three, the time that the power limit allows
    shared_energy: float = 0.037
    l2_energy: float = 0.0869
    stall_energy: float = 0.532

    launch: float = 1050
    late_launch: float = 648  # more where the next kernel's block cannot move in early
    pair: float = 217


RATES = Rates()

# By their size, the clusters that fit any H100 at once. One cannot span two of its unequal groups of SMs.
_RESIDENT_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 8: 15}
_UNEVEN = (Grouping.offsets, Grouping.spans, Grouping.counts)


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
    """The SMs, the memory and the power limit each set a time. The slowest prevails, softly: overlap is not perfect."""
    swapped, split, cluster = config.family == "skinny", config.split, config.cluster
    # A gated product costs what the plain product with all of its weights does, but for the output.
    (m, n), cluster_m, cluster_n = operand_extents(traits, config), config.cluster_m, config.cluster_n
    load, out_bytes = load._replace(n=load.n * traits.parts), traits.out_dtype.itemsize / traits.parts
    token_tile, weight_tile = (n * cluster_n, m * cluster_m) if swapped else (m * cluster_m, n * cluster_n)
    uneven = traits.grouping in _UNEVEN
    token_tiles = _mean_tiles(load.m, token_tile) if uneven else ceil(load.m / token_tile)
    weight_tiles = ceil(load.n / weight_tile)
    patches, clusters = token_tiles * weight_tiles * load.groups, max(1, sms * _RESIDENT_CLUSTERS[cluster] // H100_SMS)
    waves = max(1, patches / clusters + rates.uneven_waves) if uneven else ceil(patches / clusters)
    depth_lines = ceil_div(load.k * traits.a.dtype.itemsize, STEP_BYTES)
    steps = ceil_div(depth_lines, split)

    # What one block loads and multiplies in a step. Tokens past the edge are not loaded.
    real = min(1, (load.m / token_tiles + 8) / token_tile)
    rows, columns = (m, n * real) if swapped else (m * real, n)
    if uneven and swapped:
        n = min(n, round_up(int(columns), 16))
    slabs = min(m, rows + m / config.consumers / 2) / 64
    tensor, shared = slabs * 2 * n, slabs * (64 + n) + rows + columns
    fetched = rows * (rates.multicast_line if cluster_n > 1 else 1)
    fetched += columns * (rates.multicast_line if cluster_m > 1 else 1)
    merged = cluster == waves == 1 and min(token_tiles, weight_tiles) <= 8
    sharing = rates.merged_share if merged else rates.split_share if split > 1 and token_tiles > 1 else 1
    in_l2 = fetched * min(patches, clusters) * cluster * sharing
    feed = max((rows + columns) * rates.sm_line, in_l2 * rates.l2_line)
    compute, chain = max(tensor * rates.tensor_clock, shared * rates.shared_clock), rates.least_step
    a, b = (traits.b, traits.a) if swapped else (traits.a, traits.b)
    panels = max(a.mn_major * rows / strip(a, config.block_m), b.mn_major * columns / strip(b, config.block_n))
    chain = max(chain, panels * rates.box)
    if traits.a.granule:
        if b.granule == 1:
            compute = max(compute, (shared + slabs * n * rates.column_scales) * rates.shared_clock)
        else:
            compute += slabs * n / gcd(n, 128) * rates.segment
        compute *= rates.overlapped_factor if config.schedule == "overlapped" else rates.scaled_factor
        promotion = n * rates.promotion * (rates.overlapped_share if config.schedule == "overlapped" else 1)
        chain = max(chain, m / 64 / config.consumers * (2 * n * rates.tensor_clock + rates.chain + promotion))
    step = (compute**6 + chain**6 + feed**6 + (rates.latency / (config.stages - 1)) ** 6) ** (1 / 6)

    if uneven and not swapped:
        step *= 1 + rates.sliver * (1 - real) * m / 128

    tile_lines = m * n * out_bytes / 128
    ring_bytes = config.stages * sum(operand_extents(traits, config)) * STEP_BYTES
    if split > 1:
        exposed, last = 0.0, rates.split + m * n / 32 * (split - 1) / split * rates.split_line
    else:
        last = (
            tile_lines
            * rates.epilogue_line
            * (rates.wide_float32 if traits.out_dtype.itemsize > 2 and not swapped else 1)
        )
        if config.schedule == "deferred" and not traits.a.granule:  # in FP8 no wgmma stays in flight to hide it
            exposed = last * rates.deferred_share
        elif config.schedule == "pingpong":
            exposed = last * rates.pingpong_share
        else:
            cramped = ring_bytes + tile_lines * 128 > MAX_SHARED_BYTES
            exposed = last * (rates.cramped_share if cramped else rates.plain_share) + rates.tile
        exposed += rates.old_values if reads_old(traits, config) else 0
    in_sm = waves * steps * step + (waves - 1) * exposed

    token_lines, weight_lines = load.groups * load.m * depth_lines, load.groups * load.n * depth_lines
    reread = token_lines * (1 - 1 / weight_tiles) + weight_lines * (1 - 1 / token_tiles)
    written = load.groups * load.m * load.n * out_bytes / 128
    if traits.accumulate:
        written *= rates.add_by_threads if reads_old(traits, config) else rates.add
    memory = (
        (token_lines + weight_lines) * rates.memory_line + reread * rates.reread_line + written * rates.written_line
    )
    memory *= (
        1 + rates.idle_share * (1 - patches / waves / clusters) + rates.stall_share * exposed / (steps * step + exposed)
    )
    halved = ring_bytes < HALF_SHARED_BYTES
    if halved and waves > 1:
        memory *= rates.crowding

    energy = tensor * rates.tensor_energy + shared * rates.shared_energy + fetched * rates.l2_energy
    power = patches * cluster * (steps * energy + exposed * rates.stall_energy) / sms

    fixed = rates.launch + (not halved) * rates.late_launch + (cluster > 1) * rates.pair
    return float((in_sm**8 + memory**8 + power**8) ** (1 / 8) + last + fixed) / 1000


def _mean_tiles(rows: int, tile: int) -> float:
    """The tiles of a group, where sizes spread around the typical one."""
    return sum([ceil(rows * spread / tile) for spread in (0.74, 0.87, 1, 1.13, 1.26)]) / 5
