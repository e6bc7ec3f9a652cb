"""Sequences with many queries go to the forward kernel, which then reads its keys from the cache."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

import torch

from jitkern.attention.decode_config import TILE_ROWS
from jitkern.attention.forward import plan_config
from jitkern.attention.forward_config import Config, choose
from jitkern.attention.mask import Band
from jitkern.attention.paged_problem import PagedProblem, slots_of
from jitkern.attention.pages import Boxes, Cache, CacheRows, Paging
from jitkern.attention.problem import Problem, Variant
from jitkern.attention.rows import PANEL_COLUMNS, Strides
from jitkern.runtime.counter import COUNTER_REGION
from jitkern.runtime.device import Target
from jitkern.runtime.integers import INT32_MAX, ceil_div, round_up
from jitkern.runtime.kernel import Constant, Kernel
from jitkern.runtime.launch import Launch
from jitkern.runtime.parameters import Int32, Parameters
from jitkern.runtime.selection import select
from jitkern.runtime.settings import settings

# Up to this many rows for each KV head, reading the keys takes longer than multiplying them.
_DECODED_ROWS = 128

# With fewer rows for each key, loading them row by row costs less than gathering them, by the cache's item size.
_GATHERED_ROWS = {1: 1536, 2: 4096}

# Gathered keys and values may take this much for each SM, and this many times the output.
_ROOM_OF_SM, _ROOM_OF_OUTPUT = 512 << 10, 4

# Mirror gather.cu. Its floats count exactly up to the most runs.
_RUN, _MOST_RUNS = 32, 2**23
_GATHER_WARPS, _GATHER_BLOCKS = 8, 2  # on each SM

# Consumer warpgroups, and the registers of a producer, a consumer and a loader thread, by the widest values they serve.
_ROW_THREADS = {64: (3, 32, 136, 40), 128: (2, 32, 208, 64), 256: (2, 32, 216, 48)}

_TABLES = ("page_table", "lengths", "k_starts", "cu_seqlens_new")
_GATHER_SLOTS = slots_of(
    "k_cache", "v_cache", "keys", "values", "starts", "ends", "counter", "rows_counter", "cu_seqlens_q", *_TABLES
)


class Gathering(NamedTuple):
    """Mirrors gather.cu."""

    sequences: Int32
    q_rows: Int32
    kv_heads: Int32
    skipped: Int32
    room: Int32
    least_tokens: Int32


class Steps(NamedTuple):
    launches: list[Launch]
    regions: dict[str, int]  # of the workspace, with their bytes


@dataclass(frozen=True)
class RowConfig(Config):
    """With one more warpgroup, which loads keys row by row. See forward_rows.cuh."""

    narrow: bool
    own_registers: tuple[int, int, int]

    @property
    def registers(self) -> tuple[int, int, int]:
        return self.own_registers

    def shared_bytes(self, variant: Variant) -> int:
        staging = self.block_n * (round_up(variant.dim, PANEL_COLUMNS) + round_up(variant.v_dim, PANEL_COLUMNS))
        return super().shared_bytes(variant) + self.narrow * staging


@cache
def _row_config(variant: Variant, group: int, narrow: bool) -> Config:
    """The first that fits."""
    groups, producer, consumer, loader = next(row for dim, row in _ROW_THREADS.items() if dim >= variant.v_dim)
    configs = (
        RowConfig(groups, block_n, stages, q_stages, gcd(group, 64), 1, narrow, (producer, consumer, loader))
        for block_n, q_stages, stages in product((128, 96, 64, 32), (3, 2, 1), (4, 3, 2))
    )
    return next(config for config in configs if config.fits(variant))


def longest_decoded(problem: PagedProblem, sms: int) -> int:
    """The most queries that a sequence may have and still be left to the decode kernel.

    The forward kernel does not split keys, so it is used only if there may be enough tiles of queries to fill the GPU.
    """
    variant = problem.variant
    tokens = 2 * (problem.q_rows - problem.sequences) if problem.packed else problem.q_rows * problem.sequences
    if variant.latent or tokens * problem.heads < sms * TILE_ROWS:
        return INT32_MAX
    return max(_DECODED_ROWS // variant.group, 1)


def plan_prefill(
    problem: PagedProblem, strides: tuple[Strides, ...], cached: Cache, alignment: int, skipped: int, sms: int
) -> Steps:
    """By TMA straight from the pages if it can read them. Or else row by row, or from a gathered copy."""
    own, packed = problem.variant, problem.packed
    variant = Variant(own.dtype, own.dim, own.v_dim, problem.band.has_lower, own.score, own.sink_dtype)
    sizes = problem.sequences, problem.q_rows, problem.capacity, problem.heads, problem.kv_heads
    plain = Problem(variant, packed, *sizes, problem.band, problem.scaling)
    # In a mixed batch, most sequences decode and a few hold all the other queries.
    typical = plain._replace(packed=False, sequences=1, q_rows=problem.q_rows - problem.sequences) if packed else plain
    forced = select("attention", settings().kernel)

    def boxed_config() -> Config:
        return choose(typical, Target(sms, replace(forced, fields=(("cluster", "1"), *forced.fields))))

    if own.narrow or alignment % 16:
        config = _row_config(variant, own.group, own.narrow)
    else:
        config = boxed_config()
        # A window's first box begins early, so there boxes are small.
        small = (variant.windowed and alignment) or alignment % 64 or config.block_n % 64
        cached = cached._replace(boxes=Boxes(16 if small else 64))
    *reset, direct = plan_config(plain, strides, config, sms, own.cache_dtype, cached, skipped).launches

    least = ceil_div(_GATHERED_ROWS[own.cache_dtype.itemsize], own.group)
    needed, room = _runs(problem, skipped, sms)
    if cached.boxes.rows or problem.q_rows < least or not room:
        launches = [launch._replace(slots=slots_of("counter")) for launch in reset]
        return Steps(
            [*launches, direct._replace(slots=_forward_slots(False, "counter"))], {**COUNTER_REGION} if reset else {}
        )

    rows, regions = _RUN * room, {**COUNTER_REGION, "starts": 4 * problem.sequences, "ends": 4 * problem.sequences}
    regions |= {"keys": 2 * problem.kv_heads * rows * own.dim, "values": 2 * problem.kv_heads * rows * own.v_dim}
    strides = (strides[0], *[Strides(0, 2 * dim, 2 * dim * rows) for dim in (own.dim, own.v_dim)], strides[3])
    plan = plan_config(plain._replace(k_rows=rows), strides, boxed_config(), sms, own.cache_dtype, cached, skipped)
    gathering = Gathering(problem.sequences, problem.q_rows, problem.kv_heads, skipped, room, least)
    kernel = _gather_kernel(own.dtype, own.cache_dtype, own.dim, own.v_dim)
    blocks = min(ceil_div(room * problem.kv_heads, _GATHER_WARPS), _GATHER_BLOCKS * sms)
    launches = [
        Launch(kernel, blocks, _GATHER_SLOTS, (), (problem.band, *cached[:3], gathering)),
        plan.launches[-1]._replace(slots=_forward_slots(True, "counter")),
    ]
    if packed or needed > room:
        launches.append(direct._replace(slots=_forward_slots(False, "rows_counter")))
        regions["rows_counter"] = 4
    return Steps(launches, regions)


def _runs(problem: PagedProblem, skipped: int, sms: int) -> tuple[int, int]:
    """Of gathered keys: the most that the call can need, and how many it gets room for."""
    sequences = min(problem.sequences, problem.q_rows // (skipped + 1)) if problem.packed else problem.sequences
    needed = sequences * (ceil_div(problem.most_seen, _RUN) or 1)
    budget = sms * _ROOM_OF_SM + _ROOM_OF_OUTPUT * 2 * prod(problem.out_shape)
    run_bytes = 2 * _RUN * problem.kv_heads * (problem.variant.dim + problem.variant.v_dim)
    return needed, min(needed, budget // run_bytes, _MOST_RUNS)


@cache
def _forward_slots(gathered: bool, counter: str) -> tuple[int, ...]:
    """Mirrors the maps and pointers of Params in forward_layout.cuh."""
    k, v, ends, starts = ("keys", "values", "ends", "starts") if gathered else ("k_cache", "v_cache", "null", "null")
    sequences = "cu_seqlens_q", "null", "null", "null", ends, starts
    return slots_of("q", k, v, "out", "out", "lse", "sinks", counter, *sequences, k, v, "k_scale", "v_scale", *_TABLES)


@cache
def _gather_kernel(dtype: torch.dtype, cache_dtype: torch.dtype, dim: int, v_dim: int) -> Kernel:
    constants: dict[str, Constant] = {"Element": dtype, "Cached": cache_dtype, "DIM": dim, "V_DIM": v_dim}
    parameters = Parameters(0, len(_GATHER_SLOTS), (Band, Paging, CacheRows, CacheRows, Gathering))
    threads = 32 * _GATHER_WARPS
    return Kernel(
        "attention_gather", "attention/gather.cu", constants, parameters, threads, resident_blocks=_GATHER_BLOCKS
    )
