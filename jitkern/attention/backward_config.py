"""The backward kernels' configs: which are legal for a variant, and which to take for a problem."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import ceil, log

from jitkern.attention.problem import Problem, Variant
from jitkern.attention.rows import PANEL_COLUMNS
from jitkern.runtime.device import Target
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.runtime.kernel import MAX_SHARED_BYTES
from jitkern.runtime.selection import Selection

FAMILIES = ("narrow", "wide")
STRIP_ROWS = 16
STEP_STAGES = 4

_BARRIER_BYTES = 256
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)

# Of a consumer's 240 registers, those that the wide kernel can give to dK, dV and two tiles of scores.
_WIDE_REGISTERS = 200

# For choosing splits, the microseconds of a step, of a block of keys besides, and of launching the sums of the copies.
_STEP, _BLOCK, _SUM = 2.0, 3.0, 6.0
_BYTES_PER_MICROSECOND = 2e6


@dataclass(frozen=True)
class Config:
    family: str
    block_m: int
    block_n: int
    q_stages: int
    dout_stages: int
    pack: int = 1
    splits: int = 1

    @property
    def score_tiles(self) -> int:
        return 1 if self.block_m == 128 else 2

    def columns(self, variant: Variant) -> tuple[int, int]:
        """Of the tiles of q and k, and of those of v and dout."""
        qk, v = (round_up(dim, PANEL_COLUMNS) for dim in (variant.dim, variant.v_dim))
        return (max(qk, v),) * 2 if self.family == "narrow" else (qk, v)

    def outbox_bytes(self, variant: Variant) -> int:
        """Two tiles of float32 dQ. The wide kernel takes what memory is left, in runs of 512 bytes for each warp."""
        if self.family == "narrow":
            return 2 * 4 * self.block_m * self.columns(variant)[0]
        return 4096 * max(0, min((MAX_SHARED_BYTES - self._bytes_besides_outbox(variant)) // 4096, 8))

    def shared_bytes(self, variant: Variant) -> int:
        return self._bytes_besides_outbox(variant) + self.outbox_bytes(variant)

    def _bytes_besides_outbox(self, variant: Variant) -> int:
        qk, v = self.columns(variant)
        queries = self.block_m * (self.q_stages * qk + self.dout_stages * v)
        tiles = (queries + self.block_n * (qk + v + self.score_tiles * self.block_m)) * variant.dtype.itemsize
        return tiles + STEP_STAGES * (64 + 8 * self.block_m) + _BARRIER_BYTES


@lru_cache(maxsize=256)
def legal_configs(variant: Variant, group: int) -> list[Config]:
    """The one enumerator, behind the choice, JITKERN_KERNEL and the tests. The best tile and pack come first."""
    widest, tiles = max(variant.dim, variant.v_dim), []
    if widest <= 128 and variant.dtype.itemsize == 2:
        tiles.append(Config("narrow", 128 if widest <= 64 else 64, 128, 2, 2))
    held = ceil_div(ceil_div(variant.dim, PANEL_COLUMNS) + ceil_div(variant.v_dim, PANEL_COLUMNS), 2)
    for block_n in 96, 80, 64, 48, 32:
        if block_n * (held + variant.dtype.itemsize // 2) // 2 <= _WIDE_REGISTERS:
            rings = (Config("wide", 64, block_n, *stages) for stages in ((2, 2), (2, 1), (1, 1)))
            tiles += [ring for ring in rings if ring.shared_bytes(variant) <= MAX_SHARED_BYTES][:1]
    packs = [pack for pack in (STRIP_ROWS, 8, 4, 2, 1) if group % pack == 0]
    return [replace(tile, pack=pack, splits=splits) for tile, pack, splits in product(tiles, packs, _SPLITS)]


def choose(problem: Problem, target: Target) -> Config:
    """Only the splits depend on the lengths, and they are not compiled in."""
    configs = _shortlist(problem.variant, problem.group, target.selection)
    tile, variant, band = configs[0], problem.variant, problem.band
    count = max(problem.sequences, 1) if problem.packed else 1
    queries, keys = ceil_div(problem.q_rows, count), ceil_div(problem.k_rows, count)
    blocks = problem.sequences * problem.kv_heads * ceil_div(keys, tile.block_n)
    copy_bytes = blocks * tile.block_n * (variant.dim + variant.v_dim) * variant.dtype.itemsize
    share = 1 - min(queries, keys) / 2 / max(queries, 1) if problem.triangular else 1
    most_queries = int(queries * (1 + log(count)))  # as if packed lengths were drawn from an exponential

    def block_microseconds(queries: int, splits: int) -> float:
        seen = min(queries, max(band.upper - band.lower, 0) + tile.block_n)
        return ceil_div(ceil_div(seen * tile.pack, tile.block_m) * problem.group // tile.pack, splits) * _STEP

    def microseconds(config: Config) -> float:
        waves = blocks * config.splits / target.sms
        if not (problem.triangular or problem.packed):
            waves = ceil(waves)
        busy = waves * (share * block_microseconds(queries, config.splits) + _BLOCK)
        copies = _SUM + 2 * config.splits * copy_bytes / _BYTES_PER_MICROSECOND if config.splits > 1 else 0
        return max(busy, block_microseconds(most_queries, config.splits)) + copies

    return min(configs, key=microseconds)


@lru_cache(maxsize=1024)
def _shortlist(variant: Variant, group: int, selection: Selection) -> list[Config]:
    configs = selection.narrow(legal_configs(variant, group))
    return [config for config in configs if replace(config, splits=configs[0].splits) == configs[0]]
