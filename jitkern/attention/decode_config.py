"""The decode kernels' configs, and how their blocks form teams."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import hypot, inf

from jitkern.attention.paged_problem import PagedProblem, PagedVariant
from jitkern.runtime.device import Target
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.runtime.kernel import MAX_SHARED_BYTES
from jitkern.runtime.selection import Selection

TILE_ROWS, WARP_ROWS = 64, 16

_LOOKUP_BYTES = 8 * 8  # for each key of a step
_CONTROL_BYTES = 1792

# More tiles in a team would leave most of it idle on the short sequences of an uneven batch.
_MAX_TILES = 4
_MAX_SPECULATED = 4

_FEW_LATENT_ROWS = 16

_CLUSTERS = (8, 4, 2)

# Fitted on an H100: DRAM's bytes in a µs, the µs that one launch saves, and a cluster's µs for a key in one warp and
# for starting a warp on each SM. Large clusters stream more slowly, since they leave some SMs out.
_DRAM_RATE, _SAVED_TIME, _KEY_TIME, _WARP_TIME, _CROWDING = 3e6, 3.1, 0.05, 0.22, 1.07

# The host cannot see the lengths. It takes one sequence to be full, and the others to hold this share of that.
_FILL = 0.4


@dataclass(frozen=True)
class DecodeConfig:
    warps: int
    block_n: int
    stages: int
    cluster: int = 1

    def tile_rows(self, variant: PagedVariant) -> int:
        """Of a team's block. Eight warps multiply a 16-bit cache by wgmma, with 64 rows for each warpgroup."""
        tall = (self.warps, self.cluster) == (8, 1) and not (variant.narrow or variant.latent)
        return TILE_ROWS * (1 + tall)

    def stage_bytes(self, variant: PagedVariant) -> int:
        dims = (variant.dim,) if variant.latent else (variant.dim, variant.v_dim)
        return self.block_n * sum(round_up(dim * variant.staged_dtype.itemsize, 128) for dim in dims)

    def exchange_bytes(self, variant: PagedVariant) -> int:
        return 1024 * (self.stages + 2) if variant.latent else self.warps * _sums_bytes(variant)

    def shared_bytes(self, variant: PagedVariant) -> int:
        query, ring = round_up(2 * variant.dim, 128), self.stages * self.stage_bytes(variant)
        if self.cluster > 1:
            sums = _sums_bytes(variant)
            spare = 0 if _holds_queries(variant) else WARP_ROWS * query
            return WARP_ROWS * query + self.warps * max(ring + spare, round_up(sums, 1024)) + sums + _CONTROL_BYTES
        control = self.block_n * _LOOKUP_BYTES + _CONTROL_BYTES
        return self.tile_rows(variant) * query + ring + self.exchange_bytes(variant) + control


def _sums_bytes(variant: PagedVariant) -> int:
    """Of one warp, on their way to being joined."""
    return WARP_ROWS * (4 * round_up(variant.v_dim, 16) + 32)


def _holds_queries(variant: PagedVariant) -> bool:
    """In registers, beside the output. Mirrors decode_strips.cuh."""
    return round_up(variant.dim, 16) + 2 * round_up(variant.v_dim, 16) <= 512


@lru_cache(maxsize=256)
def legal_configs(variant: PagedVariant) -> list[DecodeConfig]:
    """The one enumerator, best first. Three stages of 32 KB keep DRAM busy, and more gain nothing."""
    if variant.latent:
        return [DecodeConfig(8, 64, 2)] if variant.narrow else [DecodeConfig(8, 64, 2), DecodeConfig(8, 32, 3)]
    # A thread holds a quarter of `dim` and half of `v_dim`, and has 208 registers among eight consumer warps.
    warps = (8, 4) if variant.dim + 2 * variant.v_dim <= 384 else (4,)
    teams = [DecodeConfig(*fields) for fields in product(warps, (128, 64, 32), (2, 3, 4))]

    def distance(config: DecodeConfig) -> tuple[int, ...]:
        stage = config.stage_bytes(variant)
        return abs(stage - (32 << 10)), abs(config.stages * stage - (96 << 10))

    clusters = [
        DecodeConfig(warps, 16, stages, cluster)
        for cluster in _CLUSTERS
        for warps, stages in ([(4, 3), (4, 2)] if cluster == 8 else [(8, 2), (4, 3), (4, 2)])
    ]
    ranked = sorted(teams, key=distance) + clusters
    return [config for config in ranked if config.shared_bytes(variant) <= MAX_SHARED_BYTES]


def choose_decode(problem: PagedProblem, target: Target) -> DecodeConfig:
    if problem.variant.latent:  # short steps start and end sooner, but with many rows they cost the tensor cores more
        few = problem.q_rows * problem.variant.group <= _FEW_LATENT_ROWS * (problem.sequences if problem.packed else 1)
        return target.selection.narrow(legal_configs(problem.variant))[-1 if few else 0]
    # Four warps leave registers for the merge to start early, which saves 1 µs. Eight are faster on many rows.
    warps = 8 if typical_rows(problem) > 16 * problem.variant.cache_dtype.itemsize else 4
    configs = shortlist(problem.variant, warps, problem.sequences > 0, target.selection)
    return min(configs, key=lambda config: _microseconds(problem, config, target.sms))


@lru_cache(maxsize=1024)
def shortlist(variant: PagedVariant, warps: int, may_cluster: bool, selection: Selection) -> tuple[DecodeConfig, ...]:
    """The best for teams, and for each shape of cluster. Clusters of four gain too seldom to be worth compiling."""
    configs = selection.narrow([config for config in legal_configs(variant) if may_cluster or config.cluster == 1])
    configs = [config for config in configs if config.cluster != 4] or configs
    best: dict[object, DecodeConfig] = {}
    for config in sorted(configs, key=lambda config: config.cluster > 1 or config.warps != warps):
        best.setdefault(config.cluster > 1 and (config.cluster, config.warps), config)
    return tuple(best.values())


def _microseconds(problem: PagedProblem, config: DecodeConfig, sms: int) -> float:
    """Less what all configs take. Teams share the keys out evenly, while a cluster is alone with its sequence."""
    variant, keys, sequences = problem.variant, problem.most_seen, problem.sequences or 1
    dims, warps, clusters = variant.dim + variant.v_dim, config.cluster * config.warps, clusters_of(problem)
    stream = keys * (_FILL + (1 - _FILL) / sequences) * dims * variant.cache_dtype.itemsize / _DRAM_RATE
    if config.cluster == 1:
        return _SAVED_TIME + stream * sequences * problem.kv_heads
    if config.cluster > sms:
        return inf
    alone = keys * _KEY_TIME * max(dims / 256, 1) / warps
    return hypot(alone, clusters * (stream * (_CROWDING if config.cluster > 2 else 1) + warps * _WARP_TIME / sms))


def tiles_of_entry(problem: PagedProblem) -> int:
    """A cluster takes 16 rows of an entry, which is a sequence or, among packed ones, a token."""
    return ceil_div(problem.variant.group * (1 if problem.packed else problem.q_rows), WARP_ROWS)


def clusters_of(problem: PagedProblem) -> int:
    return (problem.q_rows if problem.packed else problem.sequences) * problem.kv_heads * tiles_of_entry(problem)


def typical_rows(problem: PagedProblem) -> int:
    """Of a sequence and KV head. Packed sequences count as speculative steps if they could all be alike."""
    tokens = problem.q_rows
    if problem.packed:
        tokens, rest = divmod(tokens, problem.sequences or 1)
        tokens = 1 if rest or tokens > _MAX_SPECULATED else tokens
    return tokens * problem.variant.group


def tiles_of_team(problem: PagedProblem, tile_rows: int) -> int:
    return min(ceil_div(typical_rows(problem), tile_rows), _MAX_TILES) or 1
