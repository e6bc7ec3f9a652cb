"""The backward kernels' configs: which are legal for a variant, and which to take for a problem."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import ceil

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

# The shares of dK and dV that the workspace may hold for each SM, unless a batch's splits are forced.
MOST_SHARES = 5

# In steps: what it takes to open and close a block of keys, to store a share, and to add one.
_BLOCK_STEPS, _STORE_STEPS, ADD_STEPS = 3.5, 3.0, 1.2

# From this many splits on, a launch of its own adds the shares. It takes these steps to start, and as many for each
# share of an SM. Where every split stores a share at the same time, that takes longer.
_JOINED_SPLITS, _JOIN_STEPS, _CROWDED_STORE_STEPS = 5, 1.2, 5.0

# Packed sequences are likely to be split that far if they have at most this many blocks of keys for each SM.
_JOINED_BLOCKS = 0.48

# With this many blocks of keys for each SM, splits gain nothing.
_MANY_BLOCKS = 32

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
    """Lengths choose only the splits, which are a run-time value. For packed sequences it is only their limit."""
    first, *others = configs = _best_tile(problem.variant, problem.group, target.selection)
    blocks, sms = ceil_div(problem.k_rows, first.block_n), target.sms
    if blocks * problem.kv_heads * (1 if problem.packed else problem.sequences) >= _MANY_BLOCKS * sms:
        return first
    if problem.packed:
        return configs[-1]
    unsplit = unsplit_units(problem, first, sms) * blocks
    split = problem.sequences * problem.kv_heads * blocks - unsplit
    affordable = [config for config in others if split * config.splits <= MOST_SHARES * sms]
    return min([first, *affordable], key=lambda config: _steps(problem, config, unsplit, split, sms))


def unsplit_units(problem: Problem, config: Config, sms: int) -> int:
    """The KV heads of a batch whose blocks of keys fill whole waves. Only those after them are split."""
    blocks = ceil_div(problem.k_rows, config.block_n)
    if not blocks or _tapers(problem, config):  # there it is the first blocks of each that take too long
        return 0
    return problem.sequences * problem.kv_heads * blocks // sms * sms // blocks


def joins_later(problem: Problem, config: Config, sms: int) -> bool:
    """Whether blocks are split so many ways that a launch of its own adds their shares sooner than the last split."""
    if config.family != "narrow" or config.splits < _JOINED_SPLITS:
        return False
    blocks = (problem.k_rows / config.block_n + problem.sequences / 2) * problem.kv_heads
    return not problem.packed or blocks <= _JOINED_BLOCKS * sms


def _widest(problem: Problem, config: Config) -> int:
    """The most queries that see one block of keys."""
    return max(min(problem.q_rows, problem.band.upper - problem.band.lower + config.block_n), 0)


def _tapers(problem: Problem, config: Config) -> bool:
    """Whether many of a batch's blocks of keys are seen by fewer queries than the first."""
    return problem.band.has_upper and config.block_n < problem.k_rows < 4 * _widest(problem, config)


@lru_cache(maxsize=1024)
def _best_tile(variant: Variant, group: int, selection: Selection) -> list[Config]:
    configs = selection.narrow(legal_configs(variant, group))
    return [config for config in configs if replace(config, splits=configs[0].splits) == configs[0]]


def _steps(problem: Problem, config: Config, unsplit: int, split: int, sms: int) -> float:
    """Until the last thread block is done with a batch that has these blocks of keys."""
    splits, widest = config.splits, _widest(problem, config)
    longest = widest * problem.group / config.block_m
    if joins_later(problem, config, sms):
        overhead, adding = _BLOCK_STEPS + _CROWDED_STORE_STEPS, _JOIN_STEPS * (1 + split * splits / sms)
    else:
        overhead, adding = _BLOCK_STEPS + (_STORE_STEPS + ADD_STEPS) * (splits - 1) / splits, ADD_STEPS * (splits - 1)
    piece = ceil(longest / splits) + overhead
    if _tapers(problem, config):
        usual = longest * (1 - min(widest / problem.k_rows, 1) / 2)
        return max(split * (usual + splits * overhead) / sms, piece) + adding
    # The pieces start on the SMs that the last wave of whole blocks leaves idle.
    whole = longest + _BLOCK_STEPS
    left = max(split * splits - -unsplit % sms * (whole // piece), 0)
    return ceil_div(unsplit, sms) * whole + ceil(left / sms) * piece + adding
