"""From a forward problem to its launches."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch

from jitkern.attention.forward_config import Config, choose
from jitkern.attention.mask import Band
from jitkern.attention.pages import Boxes, Cache, CacheRows, Paging
from jitkern.attention.problem import Problem, Variant
from jitkern.attention.rows import Strides, element_type, rows_map, stored_columns
from jitkern.attention.softmax import Scaling
from jitkern.runtime.counter import COUNTER_REGION, reset_launch
from jitkern.runtime.device import Target
from jitkern.runtime.integers import INT32_MAX, ceil_div, check_limit, round_up
from jitkern.runtime.kernel import Constant, Kernel
from jitkern.runtime.launch import Launch
from jitkern.runtime.parameters import Int32, Parameters
from jitkern.runtime.plan import Plan
from jitkern.runtime.settings import logger
from jitkern.runtime.tensor_map import TensorMap
from jitkern.runtime.wgmma import Wgmma
from jitkern.runtime.workspace import Workspace

# A call's addresses, in the order that its launches take them. NULL is for the starts that queries never have.
Q, K, V, OUT, LSE, COUNTER, NULL, SINKS, CU_SEQLENS_Q, CU_SEQLENS_K, Q_LENGTHS, K_LENGTHS, K_STARTS = range(13)

_MAP_SLOTS = (Q, K, V, OUT)
_POINTER_SLOTS = (OUT, LSE, SINKS, COUNTER, CU_SEQLENS_Q, Q_LENGTHS, NULL, CU_SEQLENS_K, K_LENGTHS, K_STARTS)
_SLOTS = (*_MAP_SLOTS, *_POINTER_SLOTS, *[NULL] * 8)  # and a paged cache's keys, values, scales and tables
_UNPAGED = Cache()

# The units that are taken side by side at the finish should fit this much of L2, with this many tiles for each SM.
_FINAL_BYTES = 32 << 20
_FINAL_WAVES = 3

# This many packed sequences go side by side, if their keys and values fit L2 likewise. Over more waves than these,
# short ones do not, since their last tiles would all wait for memory together.
_ABREAST, _ABREAST_WAVES = 32, 6

# Drawing tiles from a counter costs a launch to clear it, which pays only past this many tiles for each SM.
_COUNTED_WAVES = 2

# Packed sequences are long from this many keys on average. The costs of their tiles then differ widely.
_LONG_KEYS = 384

_COUNTER, _RESET = Workspace(COUNTER_REGION), reset_launch(COUNTER)


class Shape(NamedTuple):
    """Mirrors schedule.cuh."""

    sequences: Int32
    q_rows: Int32
    k_rows: Int32
    heads: Int32
    group: Int32
    final_keys: Int32
    final_tiles: Int32
    abreast: Int32
    skipped: Int32


_PARAMETERS = Parameters(
    len(_MAP_SLOTS),
    len(_SLOTS) - len(_MAP_SLOTS),
    (*[Strides] * 4, Band, Paging, CacheRows, CacheRows, Strides, Strides, Boxes, Shape, Scaling),
)


@cache
def forward_kernel(variant: Variant, config: Config, cache_dtype: torch.dtype | None, boxed: bool = False) -> Kernel:
    element, v_dim = element_type(variant.dtype), round_up(variant.v_dim, 8)
    producer_registers, consumer_registers, loader_registers = config.registers
    value = torch.float16 if loader_registers and cache_dtype != element else element  # FP8 widens to it cheaply
    # ptxas refuses a wgmma that is too wide for the registers that a thread starts with.
    piece = 128 if loader_registers and v_dim > 192 else v_dim
    products = (config.block_n, element), (piece, value), (v_dim - piece or piece, value)
    constants: dict[str, Constant] = {
        "Element": element,
        "Value": value,
        "Sink": variant.sink_dtype,
        "PARTS": variant.dtype.itemsize // 2,
        "CACHED": cache_dtype is not None,
        "PAGED": boxed or loader_registers > 0,
        "Cached": cache_dtype or element,
        "DIM": variant.dim if loader_registers else round_up(variant.dim, 16),
        "V_DIM": v_dim,
        "V_PIECE": piece,
        "WINDOWED": variant.windowed,
        "SCORE": variant.score,
        "WARPGROUPS": config.warpgroups,
        "BLOCK_N": config.block_n,
        "PACK": config.pack,
        "STAGES": config.stages,
        "Q_STAGES": config.q_stages,
        "PRODUCER_REGISTERS": producer_registers,
        "CONSUMER_REGISTERS": consumer_registers,
        "LOADER_REGISTERS": loader_registers,
    }
    logger.info("attention: %s for %s", config, variant)
    return Kernel(
        "attention_forward",
        "attention/forward.cu",
        constants,
        _PARAMETERS,
        threads=128 * (config.warpgroups + 1 + bool(loader_registers)),
        shared_bytes=config.shared_bytes(variant),
        cluster=config.cluster,
        wgmmas=tuple(Wgmma(n, dtype, dtype) for n, dtype in dict.fromkeys(products)),
    )


def plan_forward(problem: Problem, strides: tuple[Strides, ...], target: Target) -> Plan:
    """`strides` are those of q, k, v and out as the kernel meets them."""
    if not (problem.tokens and problem.heads):
        return Plan("attention", problem)
    return plan_config(problem, strides, choose(problem, target), target.sms)


def plan_config(
    problem: Problem,
    strides: tuple[Strides, ...],
    config: Config,
    sms: int,
    cache_dtype: torch.dtype | None = None,
    cache: Cache = _UNPAGED,
    skipped: int = 0,
) -> Plan:
    """With `cache_dtype`, k and v come from a cache. Packed sequences of at most `skipped` rows are left out."""
    variant, packed, sequences, q_rows, k_rows, heads, kv_heads, band, scaling = problem
    (_, q_row, q_head), (_, k_row, _), (_, v_row, _), (_, out_row, out_head) = strides
    if (pack := config.pack) == 1:  # a box of one head needs no such stride, and it may hold a length
        q_head = out_head = 0
    steps = (q_row, q_head), (k_row, 0), (v_row, 0), (out_row, out_head)
    kernel, maps, key_bytes = _length_free(variant, config, cache_dtype, cache.boxes.rows, steps)

    # Each packed sequence may end in a partial tile, and so may the rows before the first and after the last.
    tiles = ceil_div(q_rows, config.tokens)
    tiles = min(tiles + sequences + 1, q_rows) if packed else tiles * sequences
    tiles = check_limit("the number of tiles", tiles * heads // pack, INT32_MAX)
    clusters, causal, group = min(tiles, sms // config.cluster), band.has_upper, heads // kv_heads
    is_long = packed and k_rows >= _LONG_KEYS * sequences
    fits = k_rows * kv_heads * key_bytes * _ABREAST <= _FINAL_BYTES * max(sequences, _ABREAST)
    abreast = packed and causal and cache_dtype is None and fits and (is_long or tiles <= _ABREAST_WAVES * clusters)
    waves = 1 if is_long and not abreast else _COUNTED_WAVES
    short_last = q_rows > config.tokens and -q_rows % config.tokens * pack >= 64  # by a whole warpgroup
    uneven = packed or causal or short_last
    counted = uneven and config.cluster == 1 and tiles > waves * clusters

    final_keys = min(_FINAL_BYTES // key_bytes * (group // pack), INT32_MAX)
    final_tiles = 1 if not causal else _FINAL_WAVES * clusters if counted else tiles
    shape = Shape(sequences, q_rows, k_rows, heads, group, final_keys, final_tiles, abreast, skipped)
    records = (*strides, band, *cache, shape, scaling)
    launch = Launch(kernel, clusters * config.cluster, _SLOTS, maps, records)
    if counted:
        return Plan("attention", problem, config, (_RESET, launch), _COUNTER)
    return Plan("attention", problem, config, (launch,))


@lru_cache(maxsize=4096)
def _length_free(
    variant: Variant,
    config: Config,
    cache_dtype: torch.dtype | None,
    box_rows: int,
    strides: tuple[tuple[int, int], ...],
) -> tuple[Kernel, tuple[TensorMap, ...], int]:
    """From the row and head strides of q, k, v and out: the kernel, its maps, and the bytes of a key and its value."""
    qk, v = stored_columns(variant.dtype, variant.dim), stored_columns(variant.dtype, variant.v_dim)
    queries, keys = (64 // config.pack, config.pack), (box_rows or config.block_n // config.cluster, 1)
    shapes = (qk, *queries), (qk, *keys), (v, *keys), (v, *queries)
    maps = tuple(
        rows_map(element_type(variant.dtype), *shape, *pair) for shape, pair in zip(shapes, strides, strict=True)
    )
    return forward_kernel(variant, config, cache_dtype, box_rows > 0), maps, 2 * (qk + v)
