"""Sequences with many queries go to the forward kernel, which then reads its keys from the cache."""

from dataclasses import replace

from jitkern.attention.decode_config import TILE_ROWS
from jitkern.attention.forward import plan_config
from jitkern.attention.forward_config import choose
from jitkern.attention.paged_problem import ADDRESSES, PagedProblem
from jitkern.attention.pages import Boxes, Cache
from jitkern.attention.problem import Problem, Variant
from jitkern.attention.rows import Strides
from jitkern.runtime.device import Target
from jitkern.runtime.integers import INT32_MAX
from jitkern.runtime.plan import Plan
from jitkern.runtime.selection import select
from jitkern.runtime.settings import settings

# Up to this many rows for each KV head, reading the keys takes longer than multiplying them.
_DECODED_ROWS = 128

# Mirrors the maps and pointers of Params in forward_layout.cuh.
_POINTERS = (
    *("q", "k_cache", "v_cache", "out", "out", "lse", "sinks", "scratch", "cu_seqlens_q", *["null"] * 5),
    *("k_cache", "v_cache", "k_scale", "v_scale", "page_table", "lengths", "k_starts", "cu_seqlens_new"),
)
_SLOTS = tuple(map(ADDRESSES.index, _POINTERS))
_NULL, _COUNTER = ADDRESSES.index("null"), ADDRESSES.index("scratch")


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
    problem: PagedProblem, strides: tuple[Strides, ...], cache: Cache, alignment: int, skipped: int, sms: int
) -> Plan:
    own, packed = problem.variant, problem.packed
    variant = Variant(own.dtype, own.dim, own.v_dim, problem.band.has_lower, own.score, own.sink_dtype)
    sizes = problem.sequences, problem.q_rows, problem.capacity, problem.heads, problem.kv_heads
    plain = Problem(variant, packed, *sizes, problem.band, problem.scaling)
    # In a mixed batch, most sequences decode and a few hold all the other queries.
    typical = plain._replace(packed=False, sequences=1, q_rows=problem.q_rows - problem.sequences) if packed else plain
    forced = select("attention", settings().kernel)
    config = choose(typical, Target(sms, replace(forced, fields=(("cluster", "1"), *forced.fields))))

    # A window's first box begins early, so there boxes are small. FP8 passes through the loader's registers.
    choices = () if own.narrow else (16,) if variant.windowed and alignment else (64, 16)
    rows = next((rows for rows in choices if alignment % rows == config.block_n % rows == 0), 0)
    cache = cache._replace(boxes=Boxes(rows))
    plan = plan_config(plain, strides, config, sms, own.cache_dtype, cache, skipped)
    *reset, forward = plan.launches
    slots = tuple(_NULL if slot == _COUNTER and not reset else slot for slot in _SLOTS)
    launches = (*[launch._replace(slots=(_COUNTER,)) for launch in reset], forward._replace(slots=slots))
    return replace(plan, launches=launches)
