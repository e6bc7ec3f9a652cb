"""The backward kernels' configs: which are legal for a variant, and which to take for a problem."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import ceil, isqrt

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
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)

# The shares of dK and dV that the workspace may hold for each SM, unless splits are forced.
_MOST_SHARES = 6

# In steps: what it takes to open and close a block of keys, to store a share, and to add one.
_BLOCK_COST, _STORE_COST, _ADD_COST = 4, 1.2, 1.2

# Shorter packed sequences start later, so they are split too, but not into pieces of fewer steps than this.
_SHORT_PIECE = 45

# Of a consumer's 240 registers, those that the wide kernel can give to dK, dV and two tiles of scores.
_WIDE_REGISTERS = 200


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

    def share_bytes(self, variant: Variant) -> int:
        """Of a block's float32 dK and dV, as the registers hold them."""
        if self.family == "narrow":
            return 4 * self.block_n * (round_up(variant.dim, 8) + round_up(variant.v_dim, 8))
        return 4 * self.block_n * round_up(sum(self.columns(variant)), 2 * PANEL_COLUMNS)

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
    """Lengths choose only the splits, which are a run-time value."""
    first, *others = _best_tile(problem.variant, problem.group, target.selection)
    most = 1 + _MOST_SHARES * target.sms // share_slots(problem, first)
    affordable = [config for config in others if config.splits <= most]
    return min(first, *affordable, key=lambda config: _steps(problem, config, target.sms)) if affordable else first


def share_slots(problem: Problem, config: Config) -> int:
    """At least the blocks of keys, since each sequence may end in a partial one."""
    keys = problem.k_rows if problem.packed else problem.k_rows * problem.sequences
    return (keys // config.block_n + problem.sequences + 1) * problem.kv_heads


def likely_longest(problem: Problem, rows: int) -> int:
    """The host does not see packed lengths, so it expects them to be skewed."""
    return ceil_div(rows, isqrt(max(problem.sequences, 1))) if problem.packed else rows


def split_queries(problem: Problem, config: Config) -> int:
    """A packed sequence gets one more split for each so many queries."""
    piece = ceil_div(likely_longest(problem, problem.q_rows), config.splits)
    return min(piece, max(piece // 4, ceil_div(_SHORT_PIECE * config.block_m, problem.group)))


@lru_cache(maxsize=1024)
def _best_tile(variant: Variant, group: int, selection: Selection) -> list[Config]:
    configs = selection.narrow(legal_configs(variant, group))
    return [config for config in configs if replace(config, splits=configs[0].splits) == configs[0]]


def _steps(problem: Problem, config: Config, sms: int) -> float:
    """Until the last thread block is done."""
    band, splits, sequences = problem.band, config.splits, max(problem.sequences, 1)
    width = band.upper - band.lower + config.block_n
    tokens = config.block_m / problem.group

    def steps_for(queries: float) -> float:
        return max(min(queries, width), 0) / tokens

    longest = steps_for(likely_longest(problem, problem.q_rows))
    if problem.packed:  # most keys belong to the longer sequences
        blocks = (problem.k_rows / config.block_n + sequences / 2) * problem.kv_heads
        usual = steps_for(2 * problem.q_rows / (sequences + 1))
    else:
        blocks, usual = ceil_div(problem.k_rows, config.block_n) * sequences * problem.kv_heads, longest
    if problem.triangular:
        usual *= 1 - min(problem.q_rows, problem.k_rows) / max(problem.k_rows, 1) / 2
    each = _BLOCK_COST + (_STORE_COST + _ADD_COST) * (splits - 1) / splits
    waves = blocks * splits / sms
    if not (problem.packed or problem.triangular):
        waves = ceil(waves)
    return max(waves * (usual / splits + each), longest / splits + each) + _ADD_COST * (splits - 1)
