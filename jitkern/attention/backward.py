"""From a backward problem to its launches and its workspace."""

from dataclasses import replace
from functools import cache, lru_cache
from math import log, prod
from typing import NamedTuple

import torch

from jitkern.attention.backward_config import STEP_STAGES, STRIP_ROWS, Config, choose
from jitkern.attention.backward_order import LEADERS, Dealing, Order, divide
from jitkern.attention.mask import Band
from jitkern.attention.problem import Problem, Variant
from jitkern.attention.rows import Strides, element_type, rows_map, stored_columns
from jitkern.attention.softmax import Scaling
from jitkern.runtime.device import Target
from jitkern.runtime.integers import INT32_MAX, ceil_div, check_limit, round_up
from jitkern.runtime.kernel import Constant, Kernel
from jitkern.runtime.launch import Launch
from jitkern.runtime.parameters import Float32, Int32, Int64, Parameters
from jitkern.runtime.plan import Plan
from jitkern.runtime.settings import logger
from jitkern.runtime.tensor_map import TensorMap
from jitkern.runtime.wgmma import Wgmma
from jitkern.runtime.workspace import Workspace

# A call's addresses, in the order that its launches take them. NULL is for the starts that queries never have.
Q, K, V, DOUT, OUT, LSE, DLSE, DQ, DK, DV, DELTA, REGIONS, LOTS, LABELS, COUNTERS, SUMS, SHARES, NULL = range(18)
CU_SEQLENS_Q, CU_SEQLENS_K, Q_LENGTHS, K_LENGTHS, K_STARTS = range(18, 23)
SCRATCH = ("delta", "regions", "lots", "labels", "counters", "sums", "shares")

_MAP_SLOTS = (Q, K, V, DOUT, DQ, DK, DV)
_POINTER_SLOTS = (DQ, DK, DV, LSE, DELTA, REGIONS, LOTS, COUNTERS, SUMS, LABELS, SHARES)
_BOUND_SLOTS = (CU_SEQLENS_Q, Q_LENGTHS, NULL, CU_SEQLENS_K, K_LENGTHS, K_STARTS)
_PREPARE_SLOTS = (OUT, DOUT, DLSE, DELTA, REGIONS, LOTS, LABELS, COUNTERS, DQ, DK, DV, *_BOUND_SLOTS)
_JOIN_SLOTS = (DK, DV, LABELS, SHARES)

# These mirror region.cuh, backward_shares.cuh and backward_prepare.cu.
_REGION_BYTES = _LOT_BYTES = _LABEL_BYTES = 32
_SORTED_RUN = 1024

_PREPARE_THREADS, _MOST_PREPARE_BLOCKS = 256, 2**20
_JOIN_THREADS = 1024


class Sizes(NamedTuple):
    """Mirrors region.cuh."""

    sequences: Int32
    q_rows: Int32
    k_rows: Int32
    heads: Int32
    kv_heads: Int32
    packed: Int32


class Extents(NamedTuple):
    """Mirrors backward_prepare.cu."""

    counters: Int64
    label_words: Int64
    dq_words: Int64
    dk_words: Int64
    dv_words: Int64
    clearing: Int32
    early: Int32


class Places(NamedTuple):
    """Mirrors backward_layout.cuh."""

    strips: Int64
    arrivals: Int64


class Joining(NamedTuple):
    """Mirrors backward_join.cu."""

    shares: Int32
    gapless: Int32
    scale: Float32


_PARAMETERS = Parameters(len(_MAP_SLOTS), len(_POINTER_SLOTS), (*[Strides] * 7, Places, Order, Sizes, Scaling))
_PREPARE_PARAMETERS = Parameters(0, len(_PREPARE_SLOTS), (Strides, Strides, Band, Extents, Sizes, Dealing))
_JOIN_PARAMETERS = Parameters(0, len(_JOIN_SLOTS), (Strides, Strides, Joining))


def gradient_shapes(problem: Problem) -> list[tuple[int, ...]]:
    """Of the dense dQ, dK and dV that the kernels write. Rows are padded to 16 bytes."""
    batch, dim, v_dim = problem.lse_shape[:-2], round_up(problem.variant.dim, 8), round_up(problem.variant.v_dim, 8)
    keys = (*batch, problem.k_rows, problem.kv_heads)
    return [(*batch, problem.q_rows, problem.heads, dim), (*keys, dim), (*keys, v_dim)]


def plan_backward(problem: Problem, strides: tuple[Strides, ...], deterministic: bool, target: Target) -> Plan:
    """`strides` are those of q, k, v, dout and out as the kernels meet them."""
    if not (problem.tokens and problem.heads):
        return Plan("attention_backward", problem)
    check_limit("q's length times its heads for each KV head", problem.q_rows * problem.group, INT32_MAX // 2)
    variant, config = problem.variant, choose(problem, target)
    pieces, order, dealing = divide(problem, config, deterministic, target.sms)

    # Each sequence may end in a partial strip. A tile that sees one block of keys needs no sums.
    strips = problem.tokens * config.pack // STRIP_ROWS + problem.sequences + 1
    summed = strips * problem.heads // config.pack if problem.k_rows > config.block_n else 0
    labels = dealing.shares * order.joins_later
    counters = 1 + summed + dealing.shares - labels
    regions = {
        "delta": 4 * problem.tokens * problem.heads,
        "regions": _REGION_BYTES * problem.sequences,
        "lots": _LOT_BYTES * order.lots,
        "labels": _LABEL_BYTES * labels,
        "counters": 4 * counters,
        "sums": 4 * summed * STRIP_ROWS * config.columns(variant)[0],
        "shares": dealing.shares * config.share_bytes(variant),
    }

    sizes = Sizes(problem.sequences, problem.q_rows, problem.k_rows, problem.heads, problem.kv_heads, problem.packed)
    q, k, v, dout, out = strides
    shapes, size = gradient_shapes(problem), variant.dtype.itemsize
    dq, dk, dv = [Strides(prod(shape[-3:]) * size, prod(shape[-2:]) * size, shape[-1] * size) for shape in shapes]

    prepare = _prepare_kernel(element_type(variant.dtype), size // 2, round_up(variant.v_dim, 8), config.block_n)
    sorting, clearing, summing = _prepare_blocks(problem, target.sms)
    words = regions["labels"] // 4, dq.row // 16, dk.row // 16, dv.row // 16
    extents = Extents(counters, *words, clearing, prepare.resident_blocks * target.sms)
    arguments = (out, dout, problem.band, extents, sizes, dealing)
    launches = [Launch(prepare, sorting + clearing + summing, _PREPARE_SLOTS, (), arguments)]
    if pieces:
        operands = (q, k, v, dout, dq, dk, dv)
        kernel, maps = _length_free(variant, replace(config, splits=1), *[each[1:] for each in operands])
        records = (*operands, Places(strips, 1 + summed), order, sizes, problem.scaling)
        launches.append(Launch(kernel, min(pieces, target.sms), _MAP_SLOTS + _POINTER_SLOTS, maps, records))
    if labels:
        join = _join_kernel(variant.dtype, shapes[1][-1], config.share_bytes(variant))
        joining = Joining(labels, problem.packed, problem.scaling.inner * problem.scaling.exponent * log(2))
        launches.append(Launch(join, min(labels, target.sms), _JOIN_SLOTS, (), (dk, dv, joining)))
    return Plan("attention_backward", problem, config, tuple(launches), Workspace(regions))


@lru_cache(maxsize=4096)
def _length_free(variant: Variant, config: Config, *strides: tuple[int, ...]) -> tuple[Kernel, tuple[TensorMap, ...]]:
    """The kernel and its maps, from the row and head strides of q, k, v, dout, dq, dk and dv."""
    qk, v = stored_columns(variant.dtype, variant.dim), stored_columns(variant.dtype, variant.v_dim)
    queries, keys = (config.block_m // config.pack, config.pack), (config.block_n, 1)
    strip = (STRIP_ROWS // config.pack, config.pack)
    shapes = (qk, *queries), (qk, *keys), (v, *keys), (v, *queries), (qk, *strip), (qk, *keys), (v, *keys)
    element = element_type(variant.dtype)
    maps = tuple(rows_map(element, *shape, *pair) for shape, pair in zip(shapes, strides, strict=True))
    return _kernel(variant._replace(windowed=False, sink_dtype=element), config), maps


@cache
def _kernel(variant: Variant, config: Config) -> Kernel:
    element, dim, v_dim = element_type(variant.dtype), round_up(variant.dim, 8), round_up(variant.v_dim, 8)
    qk_columns, v_columns = config.columns(variant)
    constants: dict[str, Constant] = {
        "Element": element,
        "PARTS": variant.dtype.itemsize // 2,
        "DIM": dim,
        "V_DIM": v_dim,
        "QK_COLUMNS": qk_columns,
        "V_COLUMNS": v_columns,
        "SCORE": variant.score,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "PACK": config.pack,
        "Q_STAGES": config.q_stages,
        "DOUT_STAGES": config.dout_stages,
        "STEP_STAGES": STEP_STAGES,
        "SCORE_TILES": config.score_tiles,
        "OUTBOX_BYTES": config.outbox_bytes(variant),
        "SHARE_BYTES": config.share_bytes(variant),
        "NARROW": config.family == "narrow",
    }
    widths = {config.block_m, dim, v_dim} if config.family == "narrow" else {config.block_n // 2, config.block_n}
    logger.info("attention_backward: %s for %s", config, variant)
    return Kernel(
        f"attention_backward_{config.family}",
        f"attention/backward_{config.family}.cu",
        constants,
        _PARAMETERS,
        threads=384,
        shared_bytes=config.shared_bytes(variant),
        wgmmas=tuple(Wgmma(n, element, element) for n in sorted({64, *widths})),
    )


def _prepare_blocks(problem: Problem, sms: int) -> tuple[int, int, int]:
    """Those that sort the sequences, that clear, and that compute deltas."""
    warps = ceil_div(problem.q_rows, _prepare_rows(problem.variant.v_dim)) * prod(problem.lse_shape[:-1])
    clearing = min(max(problem.sequences // 4, sms), _MOST_PREPARE_BLOCKS)
    summing = min(ceil_div(32 * warps, _PREPARE_THREADS), _MOST_PREPARE_BLOCKS)
    return ceil_div(problem.sequences, _SORTED_RUN), clearing, summing


def _prepare_rows(v_dim: int) -> int:
    """The rows whose deltas one warp computes."""
    return 4 if v_dim > 128 else 8 if v_dim > 64 else 16


@cache
def _prepare_kernel(element: torch.dtype, parts: int, v_dim: int, block_n: int) -> Kernel:
    constants: dict[str, Constant] = {
        "Element": element,
        "PARTS": parts,
        "V_DIM": v_dim,
        "BLOCK_N": block_n,
        "ROWS": _prepare_rows(v_dim),
    }
    return Kernel(
        "attention_backward_prepare",
        "attention/backward_prepare.cu",
        constants,
        _PREPARE_PARAMETERS,
        _PREPARE_THREADS,
        shared_bytes=4 * _SORTED_RUN + LEADERS * _REGION_BYTES + 8 * _PREPARE_THREADS // 32,
        resident_blocks=4 // parts,
    )


@cache
def _join_kernel(dtype: torch.dtype, dim: int, share_bytes: int) -> Kernel:
    constants: dict[str, Constant] = {"Element": dtype, "DIM": dim, "SHARE_BYTES": share_bytes}
    return Kernel("attention_backward_join", "attention/backward_join.cu", constants, _JOIN_PARAMETERS, _JOIN_THREADS)
