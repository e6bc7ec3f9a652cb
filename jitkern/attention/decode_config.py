"""The decode kernels' configs, and how their blocks form teams."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from jitkern.attention.paged_problem import PagedProblem, PagedVariant
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.runtime.kernel import MAX_SHARED_BYTES
from jitkern.runtime.selection import Selection

TILE_ROWS = 64

_LOOKUP_BYTES = 8 * 8  # for each key of a step
_CONTROL_BYTES = 1792

# More tiles in a team would leave most of it idle on the short sequences of an uneven batch.
_MAX_TILES = 4
_MAX_SPECULATED = 4


@dataclass(frozen=True)
class DecodeConfig:
    warps: int
    block_n: int
    stages: int

    def stage_bytes(self, variant: PagedVariant) -> int:
        dims = (variant.dim,) if variant.latent else (variant.dim, variant.v_dim)
        return self.block_n * sum(round_up(dim * variant.staged_dtype.itemsize, 128) for dim in dims)

    def exchange_bytes(self, variant: PagedVariant) -> int:
        return 4096 if variant.latent else self.warps * 16 * (4 * round_up(variant.v_dim, 16) + 32)

    def shared_bytes(self, variant: PagedVariant) -> int:
        tiles = TILE_ROWS * round_up(2 * variant.dim, 128) + self.stages * self.stage_bytes(variant)
        return tiles + self.exchange_bytes(variant) + self.block_n * _LOOKUP_BYTES + _CONTROL_BYTES


@lru_cache(maxsize=256)
def legal_configs(variant: PagedVariant) -> list[DecodeConfig]:
    """The one enumerator, best first. Three stages of 32 KB keep DRAM busy, and more gain nothing."""
    if variant.latent:
        return [DecodeConfig(8, 64, 2)]
    # A thread holds a quarter of `dim` and half of `v_dim`, and has 216 registers among eight consumer warps.
    warps = (8, 4) if variant.dim + 2 * variant.v_dim <= 384 else (4,)
    configs = [DecodeConfig(*fields) for fields in product(warps, (128, 64, 32), (2, 3, 4))]

    def distance(config: DecodeConfig) -> tuple[int, ...]:
        stage = config.stage_bytes(variant)
        return abs(stage - (32 << 10)), abs(config.stages * stage - (96 << 10))

    return sorted((config for config in configs if config.shared_bytes(variant) <= MAX_SHARED_BYTES), key=distance)


def choose_decode(problem: PagedProblem, selection: Selection) -> DecodeConfig:
    """Four warps leave registers for the merge to start early, which saves 1 µs. Eight are faster on many rows."""
    return _best(
        problem.variant, 8 if typical_rows(problem) > 16 * problem.variant.cache_dtype.itemsize else 4, selection
    )


@lru_cache(maxsize=1024)
def _best(variant: PagedVariant, warps: int, selection: Selection) -> DecodeConfig:
    return min(selection.narrow(legal_configs(variant)), key=lambda config: config.warps != warps)


def typical_rows(problem: PagedProblem) -> int:
    """Of a sequence and KV head. Packed sequences count as speculative steps if they could all be alike."""
    tokens = problem.q_rows
    if problem.packed:
        tokens, rest = divmod(tokens, problem.sequences or 1)
        tokens = 1 if rest or tokens > _MAX_SPECULATED else tokens
    return tokens * problem.variant.group


def tiles_of_team(problem: PagedProblem) -> int:
    return min(ceil_div(typical_rows(problem), TILE_ROWS), _MAX_TILES) or 1
