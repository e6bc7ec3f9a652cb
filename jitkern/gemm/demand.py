"""What a product asks of the GPU under a config, as counts. The cost model turns them into a time."""

from functools import lru_cache
from math import ceil, exp, gcd, sqrt
from statistics import fmean
from typing import NamedTuple

from jitkern.gemm.config import Config
from jitkern.gemm.division import divide
from jitkern.gemm.problem import Grouping, Load, Traits
from jitkern.gemm.resources import STEP_BYTES, operand_extents, reads_old, resources
from jitkern.runtime.device import H100_SMS
from jitkern.runtime.integers import ceil_div

_SPREAD = (0.62, 0.8, 0.93, 1.07, 1.22, 1.36)  # of groups' sizes, around the typical one
_STRIP_ROWS = 8  # that the last strip of an uneven tile loads in vain


class Demand(NamedTuple):
    """A line is 128 bytes, one row of a stage. Flags are numbers too, so that a field can hold many configs' values."""

    # Of one block, in a step along K
    tensor_clocks: float
    shared_clocks: float
    lines: float
    fetched_lines: float  # of those, its share of what a cluster loads from L2
    boxes: float  # of an operand that is contiguous along M or N, which those of 64 bytes never limit
    narrow_lines: float  # that wgmmas read in panels of under 128 bytes, the more the narrower
    column_scales: float
    scale_segments: float
    promotions: float  # of one warpgroup
    width: float  # of a wgmma
    sliver: float  # the share of a tile that waits on weights with no tokens to multiply
    read_lines: float  # from memory, as an equal share of all
    reread_lines: float  # of those, the ones that several clusters read
    shared_lines: float  # loaded, where both operands are read by several clusters
    written_lines: float

    # Of a tile
    steps: float
    stages: float
    out_lines: float
    last_lines: float  # of the last tile, which nothing hides
    eager_share: float
    eager_waits: float
    last_waits: float
    split_lines: float

    # Of the grid
    full_waves: float
    occupancy: float  # the share of the SMs that a full wave uses
    last_wave: float  # as a share of a full one
    crowding: float  # 0 while the next kernel's blocks find idle SMs, and up to 1
    merging: float  # where a single wave's blocks start in order: the tiles along its shorter side
    cluster: float  # its blocks

    one_wave: float
    half_idle: float  # of the SMs, or more
    halved: float
    paired: float
    by_turns: float
    split: float
    split_rereads: float
    lone: float  # one consumer warpgroup
    fixed_width: float  # 16-bit tiles that cannot be fitted to the waves
    chosen_width: float  # each tile takes its own, by its tokens
    overlapped: float
    deferred: float
    pingpong: float
    uneven: float
    dealt: float
    undealt_fp8: float  # dense, where SMs of unequal speed would gain from it too
    drifting: float  # tiles take unequal times, in a fixed order
    wide_float32: float
    added_by_tma: float
    added_by_threads: float


class _Tokens(NamedTuple):
    """How tiles cover a group's tokens, on average."""

    patches: float
    deviation: float  # of that count, between groups
    loaded: float  # by a tile
    multiplied: float


def demand(traits: Traits, load: Load, config: Config, sms: int) -> Demand:
    # A gated product costs what the plain product with all of its weights does, but for the output.
    features, out_bytes = load.n * traits.parts, traits.out_dtype.itemsize / traits.parts
    needs, swapped, split, cluster = resources(traits, config), config.swapped, config.split, config.cluster
    m, n = operand_extents(traits, config)
    token_tile, weight_tile = (n, m) if swapped else (m, n)
    token_pair, weight_pair = (config.cluster_n, config.cluster_m) if swapped else (config.cluster_m, config.cluster_n)
    clusters = config.resident_clusters(sms)
    weight_patches = ceil(features / weight_tile / weight_pair)
    others, uneven = weight_patches * load.groups, traits.uneven

    # The step in which a tile's work shrinks with its tokens: a narrower wgmma, or a warpgroup that sits out.
    widths = needs.widths if swapped else range(config.slabs * 64 if split == 1 else m, m + 1, config.slabs * 64)
    if uneven:
        tokens = _of_uneven_groups(load.m, widths, token_pair, evenly=swapped)
    else:
        tokens = _of_equal_groups(load.m, widths, token_pair, others, clusters, flexible=swapped and len(widths) > 1)
    waves = tokens.patches * others / clusters
    blocks, one_wave = waves * clusters * cluster, waves <= 1
    # The less sure the number of tiles, the nearer the last wave is to half full.
    sure = exp(-((3 * tokens.deviation * sqrt(load.groups) * weight_patches / clusters) ** 2))
    full_waves = sure * (ceil(waves) - 1) + (1 - sure) * max(waves - 0.5, 0)

    weights = min(weight_tile, features) if one_wave else features / weight_patches / weight_pair
    rows, columns = (weights, tokens.loaded) if swapped else (tokens.loaded, weights)
    slabs, width = (m / 64, tokens.multiplied) if swapped else (tokens.multiplied / 64, n)
    a_panels, b_panels = needs.a.mn_major * rows / needs.a_strip, needs.b.mn_major * columns / needs.b_strip
    fetched = rows / config.cluster_n + columns / config.cluster_m
    depth_lines = ceil_div(load.k * traits.a.dtype.itemsize, STEP_BYTES)
    steps = ceil_div(depth_lines, split)
    share = load.groups * H100_SMS / blocks / steps
    by_column, by_threads = needs.b.granule == 1, reads_old(traits, config)
    return Demand(
        tensor_clocks=slabs * 2 * width,
        shared_clocks=slabs * (64 + width) + rows + columns,
        lines=rows + columns,
        fetched_lines=fetched,
        boxes=max(a_panels, b_panels * (needs.b_strip != 32)),
        narrow_lines=needs.b.mn_major * slabs * 64 * (64 / needs.b_strip - 1),
        column_scales=slabs * width * by_column,
        scale_segments=slabs * n / gcd(n, 128) if traits.scaled and not by_column else 0,
        promotions=traits.scaled * m / 64 / config.consumers,
        width=width,
        sliver=(token_tile - tokens.loaded) / 128 if uneven and not swapped else 0,
        read_lines=(load.m + features) * depth_lines * share,
        reread_lines=(load.m * (1 - 1 / weight_patches) + features * (1 - 1 / tokens.patches)) * depth_lines * share,
        shared_lines=fetched * min(tokens.patches - 1, 1),
        written_lines=load.m * features * out_bytes / 128 * share,
        steps=steps,
        stages=config.stages,
        out_lines=m * n * out_bytes / 128,
        last_lines=rows * columns * out_bytes / 128 if split == 1 else 0,
        eager_share=needs.eager_rounds / needs.rounds if needs.rounds else 1,
        eager_waits=max(needs.eager_rounds - 1, 0),
        last_waits=max(needs.rounds - 1, 0),
        split_lines=m * n / 32 * (split - 1) / split,
        full_waves=full_waves,
        occupancy=clusters * cluster / sms,
        last_wave=min(waves - full_waves, 1),
        crowding=min(max(2 * blocks / sms - 1, 0), 1),
        merging=min(tokens.patches, weight_patches) if one_wave and cluster == 1 else 0,
        cluster=cluster,
        one_wave=one_wave,
        half_idle=2 * blocks <= sms,
        halved=needs.resident_blocks > 1,
        paired=token_pair * weight_pair == 2,
        by_turns=config.by_turns,
        split=split > 1,
        split_rereads=split > 1 and tokens.patches > 1,
        lone=config.consumers == 1,
        fixed_width=not (swapped or traits.scaled or uneven),
        chosen_width=swapped and uneven,
        overlapped=config.schedule == "overlapped",
        deferred=config.schedule == "deferred",
        pingpong=config.schedule == "pingpong",
        uneven=uneven,
        dealt=config.dealt,
        undealt_fp8=traits.scaled and traits.grouping == Grouping.batch and not config.dealt,
        drifting=traits.grouping != Grouping.batch and not config.dealt and not one_wave,
        wide_float32=traits.out_dtype.itemsize > 2 and not swapped,
        added_by_tma=traits.accumulate and not by_threads,
        added_by_threads=by_threads,
    )


def _of_equal_groups(tokens: int, widths: range, pair: int, others: int, clusters: int, flexible: bool) -> _Tokens:
    """A single wave lasts as long as its widest tile."""
    if flexible:
        patches, widest = divide(tokens, widths, pair, others, clusters)
    else:
        patches, widest = ceil(tokens / widths[-1] / pair), min(widths[-1], tokens)
    if patches * others <= clusters:
        return _Tokens(patches, 0, widest, _covering(widest, widths))
    mean = tokens / patches / pair
    return _Tokens(patches, 0, mean, max(widths[0], _covering(tokens, widths) / patches / pair))


@lru_cache(maxsize=4096)
def _of_uneven_groups(typical: int, widths: range, pair: int, evenly: bool) -> _Tokens:
    sizes = [typical * factor for factor in _SPREAD]
    counts = [ceil(size / widths[-1] / pair) for size in sizes]
    if evenly:
        tiles = [(count, size / count / pair) for size, count in zip(sizes, counts, strict=True)]
        multiplied = fmean([count * _covering(each, widths) for count, each in tiles])
    else:
        multiplied = fmean([_covering(size, widths) for size in sizes]) / pair
    patches = fmean(counts)
    deviation = sqrt(fmean([(count - patches) ** 2 for count in counts]))
    return _Tokens(patches, deviation, min(typical / patches / pair + _STRIP_ROWS, widths[-1]), multiplied / patches)


def _covering(tokens: float, widths: range) -> int:
    return max(widths[0], ceil(tokens / widths.step) * widths.step)
