"""The configs that are legal for a problem."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from jitkern.fp8 import SCALE_BLOCK
from jitkern.gemm.config import Config
from jitkern.gemm.problem import Gate, Grouping, Load, Traits
from jitkern.gemm.resources import (
    GATHER_SHARED_BYTES,
    HALF_SHARED_BYTES,
    fits_half,
    is_staged,
    least_epilogue_bytes,
    live_registers,
    message_bytes,
    out_transposed,
    stage_bytes,
    tile_registers,
    widths,
)
from jitkern.runtime.kernel import MAX_SHARED_BYTES


def legal_configs(traits: Traits, load: Load, sms: int) -> list[Config]:
    """The one enumerator, behind the cost model, JITKERN_KERNEL and the tests."""
    return [
        config
        for config in _configs(traits._replace(m=0, n=traits.n if traits.gate == Gate.halves else 0, k=0))
        if config.cluster * (config.patches(load.m, load.n) * load.groups if _takes_one_wave(config) else 1) <= sms
    ]


def _takes_one_wave(config: Config) -> bool:
    """A split has no loop over tiles. Clusters past two leave SMs unused, which pays only where L2 sets the time."""
    return config.split > 1 or config.by_turns


# The tiles that won somewhere in sweeps on an H100: (block_m, consumers, block_n...). Each one listed is a kernel that
# some token count will need, so a near-duplicate costs more in warm-up than it gains.
Tiles = dict[str, list[tuple[int, ...]]]
_HALF_TILES: Tiles = {
    "wide": [(64, 1, 64, 80, 96, 128, 144), (128, 2, 64, 80, 96, 128, 144, 160, 192, 224, 256)],
    "skinny": [
        (64, 1, 32, 64, 96, 128),
        (128, 2, 64, 96, 128, 160, 192, 224, 256),
        (192, 3, 96, 128, 160, 192),
        (256, 2, 128, 160),
    ],
}
_FP8_TILES: Tiles = {
    "wide": [(64, 1, 48, 64, 96, 128), (128, 2, 32, 64, 96, 128, 160, 192), (192, 3, 96, 128), (256, 2, 128)],
    "skinny": [(64, 1, 16, 32, 64, 128), (128, 2, 64, 96, 128, 192), (192, 3, 128)],
}
# Of the output, so each takes twice its width of weights.
_GATED_TILES: Tiles = {
    "wide": [(64, 1, 32, 64, 96, 128), (128, 2, 64, 96, 128)],
    "skinny": [(64, 1, 16, 32, 64), (128, 2, 64, 96, 128)],
}
_MOST_STAGES = 16
_MOST_GATHERED = 128  # tokens, whose places fill the registers of two loading warps


@lru_cache(maxsize=256)
def _configs(traits: Traits) -> list[Config]:
    configs = []
    for tile in _tilings(traits):
        variants = [replace(tile, cluster_m=down, cluster_n=across) for down, across in _clusters(traits, tile)]
        if traits.grouping != Grouping.batch or (traits.scaled and tile.block_m * tile.block_n >= 128 * 128):
            variants += [replace(variant, dealt=True) for variant in variants]
        schedule = "overlapped" if tile.schedule == "overlapped" else "plain"
        variants += [replace(tile, schedule=schedule, split=split) for split in _splits(traits, tile)]
        configs += [replace(each, stages=stages) for each in variants for stages in _stage_counts(traits, each)]
    return list(dict.fromkeys(configs))


def _splits(traits: Traits, tile: Config) -> tuple[int, ...]:
    if traits.grouping != Grouping.batch or traits.quantized or tile.block_m > 128 or tile.block_n > 192:
        return ()
    return (2, 3, 4, 5, 8) if tile.block_n <= 144 else (2, 3) if tile.swapped and not traits.scaled else ()


def _clusters(traits: Traits, tile: Config) -> list[tuple[int, int]]:
    """The values of cluster_m and cluster_n."""
    # Gathered tokens cannot be multicast, and blocks that share weights would wait on each other's gathers.
    pairs = [] if traits.gathered else [(2, 1), (1, 2)] if tile.block_n >= 64 else [(2, 1)]
    if traits.uneven and not traits.scaled:  # a group with an odd number of tiles would cost one more
        pairs = [pair for pair in pairs if pair[tile.swapped] == 1]
    # Small tiles load so much that L2 sets the time of a single wave.
    small = tile.swapped and tile.block_m == 64 and tile.block_n >= 96
    crowds = small and traits.grouping == Grouping.batch and traits.parts == 1 and not traits.scaled
    return [(1, 1), *pairs, *([(4, 1), (4, 2)] if crowds else [])]


def _tilings(traits: Traits) -> Iterator[Config]:
    tiles = _GATED_TILES if traits.parts > 1 else _FP8_TILES if traits.scaled or traits.quantized else _HALF_TILES
    for family, rows in tiles.items():
        # A token's amax, and an interleaved gate's two parts, must lie within four lanes.
        if family == "skinny" and (traits.quantized or traits.gate == Gate.interleaved):
            continue
        for block_m, consumers, *block_ns in rows:
            for block_n in block_ns:
                if traits.gathered and (block_n if family == "skinny" else block_m) > _MOST_GATHERED:
                    continue
                if traits.quantized and block_n != SCALE_BLOCK:
                    continue
                tile = partial(Config, family, block_m, block_n, consumers)
                hidden = [config for config in map(tile, _schedules(traits, tile())) if _fits_registers(traits, config)]
                yield from hidden
                if all(config.schedule == "pingpong" for config in hidden) and _fits_registers(traits, tile()):
                    yield tile()


def _schedules(traits: Traits, tile: Config) -> Iterator[str]:
    """The ways to hide something that are worth their registers. A tile that has one never runs plain."""
    if traits.scaled:
        if traits.parts == tile.slabs == len(widths(traits, tile)) == 1 and tile.block_n > 16:
            yield "overlapped"
        return
    narrow = traits.out_dtype.itemsize == 2
    if narrow and traits.accumulate:
        return
    if narrow and is_staged(traits, tile) and tile.block_m * tile.block_n >= 128 * 128:
        yield "deferred"
    if traits.parts == 1 and tile.block_m == 128 and tile.block_n in (128, 160 if narrow else 192):
        yield "pingpong"


def _fits_registers(traits: Traits, config: Config) -> bool:
    # Loading old 16-bit values across the output's rows takes about as many registers again.
    scattered = traits.accumulate and traits.out_dtype.itemsize == 2 and out_transposed(traits, config)
    return live_registers(traits, config) * (2 if scattered else 1) <= tile_registers(config)


def _stage_counts(traits: Traits, config: Config) -> list[int]:
    """As many as fit an SM; as many as fit half of one; or one fewer, which leaves room to store a tile at once."""
    fixed = config.consumers * least_epilogue_bytes(traits, config) + message_bytes(config)
    each = stage_bytes(traits, config)
    most, in_half = (min((room - fixed) // each, _MOST_STAGES) for room in (MAX_SHARED_BYTES, HALF_SHARED_BYTES))
    if traits.gathered:
        return [most if config.swapped else min((GATHER_SHARED_BYTES - fixed) // each, most)]
    # Only in clusters, which the GPU spreads over its SMs. Lone blocks that start early can pair up on a few.
    if in_half >= 5 and fits_half(traits, config) and config.cluster > 1 and not (config.by_turns or config.dealt):
        return [in_half, most]
    if config.split == 1 and config.schedule != "deferred" and 4 <= most <= 5:
        return [most - 1, most]
    return [most] if most >= 3 else []
