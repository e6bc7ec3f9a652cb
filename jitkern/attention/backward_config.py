"""The backward kernels' configs: which are legal for a variant, and which to take for a problem."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from jitkern.attention.problem import Variant
from jitkern.attention.rows import PANEL_COLUMNS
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


@lru_cache(maxsize=1024)
def choose(variant: Variant, group: int, selection: Selection) -> Config:
    """Lengths have no say. Splits round their shares of dK and dV, so only JITKERN_KERNEL asks for them."""
    return selection.narrow(legal_configs(variant, group))[0]
