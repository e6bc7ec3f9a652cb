"""The ways to tile a product, what each needs of an SM, and which are legal for a problem."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from math import gcd
from typing import NamedTuple

from jitkern.gemm.problem import Form, Grouping, Load, Order, Traits
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.runtime.kernel import MAX_SHARED_BYTES
from jitkern.runtime.tensor_map import widest_swizzle

STEP_BYTES = 128  # of K in a stage: one swizzle span, and for FP8 one scale block
HALF_SHARED_BYTES = (MAX_SHARED_BYTES - 1024) // 2  # each resident block reserves 1 KB

# Registers of a producer and of a consumer thread, by the number of consumer warpgroups. 0 leaves them equal.
# A producer that loads no scales makes do with 24.
_REGISTERS = {1: (0, 0), 2: (40, 232), 3: (32, 160)}


@dataclass(frozen=True, slots=True)
class Config:
    """Sizes are wgmma's. In the `skinny` family the operands swap, so block_m runs along N and block_n along M."""

    family: str
    block_m: int
    block_n: int
    consumers: int
    schedule: str = "plain"  # deferred and pingpong hide the epilogue, overlapped the FP8 promotion
    cluster_m: int = 1
    cluster_n: int = 1
    split: int = 1
    stages: int = 0

    @property
    def swapped(self) -> bool:
        return self.family == "skinny"

    @property
    def slabs(self) -> int:
        """The 64-row wgmmas of one warpgroup."""
        return self.block_m // 64 // (1 if self.schedule == "pingpong" else self.consumers)

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split

    def patches(self, m: int, n: int) -> int:
        """How many times a cluster takes its tiles to cover one group."""
        rows, columns = (n, m) if self.swapped else (m, n)
        return ceil_div(rows, self.block_m * self.cluster_m) * ceil_div(columns, self.block_n * self.cluster_n)


class Resources(NamedTuple):
    """What follows from a config for given traits. The kernel asserts that it agrees."""

    a: Form
    b: Form
    a_segment: int
    b_segment: int
    a_strip: int
    b_strip: int
    width_step: int
    out_transposed: bool
    piece_n: int
    staged_pieces: int
    epilogue_bytes: int
    shared_bytes: int
    threads: int
    registers: tuple[int, int]
    spare_registers: int
    resident_blocks: int


def resources(traits: Traits, config: Config) -> Resources:
    a, b = (traits.b, traits.a) if config.swapped else (traits.a, traits.b)
    a_segment, b_segment = _segments(traits, config)
    piece_n = _piece_n(traits, config)
    ring_bytes = config.stages * _stage_bytes(traits, config) + 8
    least = _least_epilogue_bytes(traits, config)
    halved = ring_bytes + config.consumers * least <= HALF_SHARED_BYTES and _fits_half(traits, config)
    staged_pieces, epilogue_bytes = 0, least
    if _staged(traits, config):
        piece_bytes = 64 * piece_n * traits.out_dtype.itemsize
        room = ((HALF_SHARED_BYTES if halved else MAX_SHARED_BYTES) - ring_bytes) // config.consumers
        pieces = config.slabs * config.block_n // piece_n
        staged_pieces = ceil_div(pieces, ceil_div(pieces, room // piece_bytes))
        epilogue_bytes = staged_pieces * piece_bytes
    return Resources(
        a=a,
        b=b,
        a_segment=a_segment,
        b_segment=b_segment,
        a_strip=_strip(a, config.block_m),
        b_strip=_strip(b, config.block_n),
        width_step=_width_step(traits, config),
        out_transposed=_out_transposed(traits, config),
        piece_n=piece_n,
        staged_pieces=staged_pieces,
        epilogue_bytes=epilogue_bytes,
        shared_bytes=ring_bytes + config.consumers * epilogue_bytes,
        threads=128 * config.consumers + (128 if config.consumers > 1 or traits.scaled else 64),
        registers=(24, 240) if config.consumers == 2 and not traits.scaled else _REGISTERS[config.consumers],
        spare_registers=_tile_registers(config, halved) - _live_registers(traits, config),
        resident_blocks=2 if halved else 1,
    )


def reads_old(traits: Traits, config: Config) -> bool:
    """Whether threads load what they accumulate into, rather than leave the addition to TMA.

    TMA would round a 16-bit sum twice. It adds float32 a fifth slower, but needs no registers for the old values.
    """
    by_tma = traits.out_dtype.itemsize == 4 and _staged(traits, config) and config.slabs * config.block_n > 128
    return traits.accumulate and not by_tma


def legal_configs(traits: Traits, load: Load, sms: int) -> list[Config]:
    """The one enumerator, behind the cost model, JITKERN_KERNEL and the tests."""
    return [
        config
        for config in _configs(traits._replace(m=0, n=0, k=0))
        # A split has no loop over tiles, so all of its clusters must fit at once.
        if config.cluster * (config.patches(load.m, load.n) * load.groups if config.split > 1 else 1) <= sms
    ]


# The tiles that won somewhere in sweeps on an H100: (block_m, consumers, block_n...). Each one listed is a kernel that
# some token count will need, so a near-duplicate costs more in warm-up than it gains.
_TILES = {
    "wide": [
        (64, 1, 64, 96, 128, 144),
        (128, 2, 32, 64, 96, 128, 144, 160, 192, 224, 256),
        (192, 3, 128, 176),
        (256, 2, 112, 128),
    ],
    "skinny": [(64, 1, 16, 32, 64, 128), (128, 2, 64, 96, 128, 192, 256), (192, 3, 128)],
}
_FP8_ONLY = {(64, 16), (128, 32), (192, 128), (256, 112), (256, 128)}
_SPLITS = (2, 3, 4, 5, 8)
_MOST_STAGES = 16


@lru_cache(maxsize=256)
def _configs(traits: Traits) -> list[Config]:
    configs = []
    for tile in _tilings(traits):
        sizes = (tile.family, tile.block_m, tile.block_n, tile.consumers)
        pairs_columns = tile.block_n >= 64 and _width_step(traits, tile) == tile.block_n
        variants = [(tile.schedule, *pair, 1) for pair in ((1, 1), (2, 1), (1, 2))[: 2 + pairs_columns]]
        if traits.grouping == Grouping.batch and tile.block_m <= 128 and tile.block_n <= 144:
            schedule = "overlapped" if tile.schedule == "overlapped" else "plain"
            variants += [(schedule, 1, 1, split) for split in _SPLITS]
        for variant in variants:
            configs += [Config(*sizes, *variant, stages) for stages in _stage_counts(traits, Config(*sizes, *variant))]
    return list(dict.fromkeys(configs))


def _tilings(traits: Traits) -> Iterator[Config]:
    for family, rows in _TILES.items():
        for block_m, consumers, *widths in rows:
            for block_n in widths:
                if (block_m, block_n) in _FP8_ONLY and not traits.scaled:
                    continue
                tile = partial(Config, family, block_m, block_n, consumers)
                hidden = [config for config in map(tile, _schedules(traits, tile())) if _fits_registers(traits, config)]
                yield from hidden
                if all(config.schedule == "pingpong" for config in hidden) and _fits_registers(traits, tile()):
                    yield tile()


def _schedules(traits: Traits, tile: Config) -> Iterator[str]:
    """The ways to hide something that are worth their registers. A tile that has one never runs plain."""
    narrow = traits.out_dtype.itemsize == 2
    if narrow and not traits.accumulate and _staged(traits, tile) and tile.block_m * tile.block_n >= 128 * 128:
        yield "deferred"
    if traits.scaled:
        if tile.slabs == 1 and tile.block_n > 16 and _width_step(traits, tile) == tile.block_n:
            yield "overlapped"
    elif (
        tile.block_m == 128
        and tile.block_n in ((128, 160) if narrow else (128, 192))
        and not (narrow and traits.accumulate)
    ):
        yield "pingpong"


def _fits_registers(traits: Traits, config: Config) -> bool:
    scattered = traits.accumulate and traits.out_dtype.itemsize == 2 and _out_transposed(traits, config)
    return _live_registers(traits, config) * (2 if scattered else 1) <= _tile_registers(config)


def _out_transposed(traits: Traits, config: Config) -> bool:
    return (traits.order == Order.column_major) != config.swapped


def _stage_counts(traits: Traits, config: Config) -> list[int]:
    """As many as fit an SM; as many as fit half of one; or one fewer, which leaves room to store a tile at once."""
    fixed, each = config.consumers * _least_epilogue_bytes(traits, config) + 8, _stage_bytes(traits, config)
    most, in_half = (min((room - fixed) // each, _MOST_STAGES) for room in (MAX_SHARED_BYTES, HALF_SHARED_BYTES))
    # Only in clusters, which the GPU spreads over its SMs. Lone blocks that start early can pair up on a few.
    if in_half >= 5 and _fits_half(traits, config) and config.cluster > 1:
        return [in_half, most]
    if config.split == 1 and config.schedule != "deferred" and 4 <= most <= 5:
        return [most - 1, most]
    return [most] if most >= 3 else []


def _tile_registers(config: Config, halved: bool = False) -> int:
    """How many registers of a consumer thread can hold tiles, the rest being for addresses and the scheduler."""
    return 96 if halved else 200 if config.consumers < 3 else 128


def _live_registers(traits: Traits, config: Config) -> int:
    sums = config.slabs * config.block_n // 2
    return (
        sums
        + (config.block_n // 2 if traits.scaled else 0) * (1 + (config.schedule == "overlapped"))
        + (sums // 2 if config.schedule == "deferred" else 0)
    )


def _fits_half(traits: Traits, config: Config) -> bool:
    return config.consumers == 1 and _live_registers(traits, config) <= _tile_registers(config, halved=True)


def _staged(traits: Traits, config: Config) -> bool:
    return traits.order != Order.strided and config.split == 1


def _strip(form: Form, block: int) -> int:
    """The rows or columns of one box of a tile at the edge. Along contiguous memory, that is a swizzled panel."""
    return widest_swizzle(block * 2) // 2 if form.mn_major else 16 if block <= 64 else 32


def _piece_n(traits: Traits, config: Config) -> int:
    return widest_swizzle(config.block_n * traits.out_dtype.itemsize) // traits.out_dtype.itemsize


def _least_epilogue_bytes(traits: Traits, config: Config) -> int:
    """Of one warpgroup."""
    if _staged(traits, config):
        return min(8192, 64 * config.slabs * config.block_n * traits.out_dtype.itemsize)
    return (config.split - 1) * ceil_div(config.slabs * config.block_n // 8, config.split) * 128 * 16


def _stage_bytes(traits: Traits, config: Config) -> int:
    """Operands, scales and two barriers."""
    extents = (config.block_m, config.block_n)
    scales = sum(
        round_up(4 * extent // segment, 16) for extent, segment in zip(extents, _segments(traits, config), strict=True)
    )
    return sum(extents) * STEP_BYTES + (scales if traits.scaled else 0) + 16


def _segments(traits: Traits, config: Config) -> tuple[int, int]:
    """How many of a tile's rows, and of its columns, are sure to share a scale."""
    starts_anywhere = traits.grouping in (Grouping.offsets, Grouping.spans, Grouping.counts)
    tokens, weights = 1 if starts_anywhere else traits.a.granule or 1, traits.b.granule or 1
    rows, columns = (weights, tokens) if config.swapped else (tokens, weights)
    return gcd(rows, config.block_m), gcd(columns, config.block_n)


def _width_step(traits: Traits, config: Config) -> int:
    """Where groups have any number of tokens along the columns, each tile picks among several wgmma widths."""
    if config.swapped and traits.grouping not in (Grouping.batch, Grouping.depth) and not traits.a.mn_major:
        return 16 if config.block_n <= 128 else 32
    return config.block_n
