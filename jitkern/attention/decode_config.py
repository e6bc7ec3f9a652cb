"""The decode kernel's configs, and how its blocks form teams."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from jitkern.attention.paged_problem import PagedProblem, PagedVariant
from jitkern.attention.rows import PANEL_COLUMNS
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.runtime.kernel import MAX_SHARED_BYTES
from jitkern.runtime.selection import Selection

TILE_ROWS = 64

_LOOKUP_BYTES = 8 * 8  # for each key of a step
_CONTROL_BYTES = 2048
_HANDOVER_BYTES = 4096

# More tiles in a team would leave most of it idle on the short sequences of an uneven batch.
_MAX_TILES = 4
_MAX_SPECULATED = 8


@dataclass(frozen=True)
class DecodeConfig:
    block_n: int
    stages: int
    evict: bool

    def shared_bytes(self, variant: PagedVariant) -> int:
        qk, v = (2 * round_up(dim, PANEL_COLUMNS) for dim in (variant.dim, variant.v_dim))
        tables = self.block_n * _LOOKUP_BYTES + _CONTROL_BYTES
        if variant.latent:
            return (TILE_ROWS + self.stages * self.block_n) * qk + tables + _HANDOVER_BYTES
        return 2 * TILE_ROWS * qk + self.stages * self.block_n * (qk + v) + tables


@lru_cache(maxsize=256)
def legal_configs(variant: PagedVariant) -> list[DecodeConfig]:
    """The one enumerator, best first."""
    widths = (128, 64) if variant.dim + variant.v_dim <= 128 else (64, 128, 32) if variant.v_dim <= 128 else (64, 32)
    stages = (2,) if variant.latent else (5, 4, 3, 2)
    configs = [DecodeConfig(*fields) for fields in product((64,) if variant.latent else widths, stages, (True, False))]
    return [config for config in configs if config.shared_bytes(variant) <= MAX_SHARED_BYTES]


@lru_cache(maxsize=1024)
def choose_decode(variant: PagedVariant, selection: Selection) -> DecodeConfig:
    return selection.narrow(legal_configs(variant))[0]


def tiles_of_team(problem: PagedProblem) -> int:
    """Enough for a typical sequence's rows. Packed sequences count as speculative steps if they could all be alike."""
    tokens = problem.q_rows
    if problem.packed:
        tokens, rest = divmod(tokens, problem.sequences or 1)
        tokens = 1 if rest or tokens > _MAX_SPECULATED else tokens
    return min(ceil_div(tokens * problem.variant.group, TILE_ROWS), _MAX_TILES) or 1
