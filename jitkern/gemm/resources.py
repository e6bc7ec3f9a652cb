"""What a config needs of an SM: shared memory, registers and threads."""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from jitkern.gemm.config import Config
from jitkern.gemm.problem import Form, Gate, Grouping, Order, Traits
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.runtime.kernel import MAX_SHARED_BYTES
from jitkern.runtime.tensor_map import widest_swizzle

STEP_BYTES = 128  # of K in a stage: one swizzle span, and for FP8 one scale block
HALF_SHARED_BYTES = (MAX_SHARED_BYTES - 1024) // 2  # each resident block reserves 1 KB
GATHER_SHARED_BYTES = 195 * 1024  # leaves L1 the 60 KB through which gathered rows are in flight
_REGISTER_BYTES = 4 * 128  # of a warpgroup

# Registers of a producer and of a consumer thread, by the number of consumer warpgroups. 0 leaves them equal.
# A producer that leaves all loads to TMA makes do with 24.
_REGISTERS = {1: (0, 0), 2: (40, 232), 3: (32, 160)}


class Resources(NamedTuple):
    """What follows from a config for given traits. The kernel asserts that it agrees."""

    a: Form
    b: Form
    a_segment: int
    b_segment: int
    a_strip: int
    b_strip: int
    widths: range
    out_transposed: bool
    piece_n: int
    staged_pieces: int
    rounds: int
    eager_rounds: int
    epilogue_bytes: int
    shared_bytes: int
    threads: int
    registers: tuple[int, int]
    spare_registers: int
    resident_blocks: int


@lru_cache(maxsize=4096)
def resources(traits: Traits, config: Config) -> Resources:
    a, b = (traits.b, traits.a) if config.swapped else (traits.a, traits.b)
    a_segment, b_segment = _segments(traits, config)
    piece_n = _piece_n(traits, config)
    ring_bytes = config.stages * stage_bytes(traits, config) + message_bytes(config)
    least = least_epilogue_bytes(traits, config)
    halved = ring_bytes + config.consumers * least <= HALF_SHARED_BYTES and fits_half(traits, config)
    staged_pieces, rounds, eager_rounds, epilogue_bytes = 0, 0, 0, least
    if is_staged(traits, config):
        piece_bytes = 64 * piece_n * traits.out_dtype.itemsize
        roomy = traits.gathered and ring_bytes + config.consumers * least <= GATHER_SHARED_BYTES
        most = HALF_SHARED_BYTES if halved else GATHER_SHARED_BYTES if roomy else MAX_SHARED_BYTES
        room = (most - ring_bytes) // config.consumers
        pieces = config.slabs * config.block_n // piece_n
        rounds = ceil_div(pieces, room // piece_bytes)
        staged_pieces = ceil_div(pieces, rounds)
        epilogue_bytes = staged_pieces * piece_bytes
        held_pieces = held_registers(traits, config) * _REGISTER_BYTES // piece_bytes
        eager_rounds = ceil_div(pieces - held_pieces, staged_pieces)
    return Resources(
        a=a,
        b=b,
        a_segment=a_segment,
        b_segment=b_segment,
        a_strip=strip(a, config.block_m),
        b_strip=strip(b, config.block_n),
        widths=widths(traits, config),
        out_transposed=out_transposed(traits, config),
        piece_n=piece_n,
        staged_pieces=staged_pieces,
        rounds=rounds,
        eager_rounds=eager_rounds,
        epilogue_bytes=epilogue_bytes,
        shared_bytes=ring_bytes + config.consumers * epilogue_bytes,
        threads=128 * config.consumers + (128 if config.consumers > 1 or traits.scaled or traits.gathered else 64),
        registers=(24, 240)
        if config.consumers == 2 and not (traits.scaled or traits.gathered)
        else _REGISTERS[config.consumers],
        spare_registers=tile_registers(config, halved) - live_registers(traits, config),
        resident_blocks=2 if halved else 1,
    )


def reads_old(traits: Traits, config: Config) -> bool:
    """Whether threads load what they accumulate into, rather than leave the addition to TMA.

    TMA would round a 16-bit sum twice. It adds float32 a fifth slower, but needs no registers for the old values.
    """
    by_tma = traits.out_dtype.itemsize == 4 and is_staged(traits, config) and config.slabs * config.block_n > 128
    return traits.accumulate and not by_tma


def out_transposed(traits: Traits, config: Config) -> bool:
    return (traits.order == Order.column_major) != config.swapped


def tile_registers(config: Config, halved: bool = False) -> int:
    """How many registers of a consumer thread can hold tiles, the rest being for addresses and the scheduler."""
    return 96 if halved else 200 if config.consumers < 3 else 128


def live_registers(traits: Traits, config: Config) -> int:
    return _working_registers(traits, config) + held_registers(traits, config)


def held_registers(traits: Traits, config: Config) -> int:
    """Those in which a deferred epilogue keeps rounded sums: for all of a tile if they fit, and at least for half."""
    if config.schedule != "deferred":
        return 0
    whole = config.slabs * config.block_n // 4
    return max(whole // 2, min(whole, tile_registers(config) - _working_registers(traits, config)))


def _working_registers(traits: Traits, config: Config) -> int:
    products = (config.block_n // 2 if traits.scaled else 0) * (1 + (config.schedule == "overlapped"))
    return config.slabs * config.block_n // 2 * traits.parts + products


def fits_half(traits: Traits, config: Config) -> bool:
    return config.consumers == 1 and live_registers(traits, config) <= tile_registers(config, halved=True)


def is_staged(traits: Traits, config: Config) -> bool:
    return traits.order != Order.strided and config.split == 1 and not traits.quantized


def strip(form: Form, block: int) -> int:
    """The rows or columns of one box of a tile at the edge. Along contiguous memory, that is a swizzled panel."""
    return widest_swizzle(block * 2) // 2 if form.mn_major else 16 if block <= 64 else 32


def _piece_n(traits: Traits, config: Config) -> int:
    return widest_swizzle(config.block_n * traits.out_dtype.itemsize) // traits.out_dtype.itemsize


def least_epilogue_bytes(traits: Traits, config: Config) -> int:
    """Of one warpgroup."""
    if is_staged(traits, config):
        return min(8192, 64 * config.slabs * config.block_n * traits.out_dtype.itemsize)
    return (config.split - 1) * ceil_div(config.slabs * config.block_n // 8, config.split) * traits.parts * 128 * 16


def operand_extents(traits: Traits, config: Config) -> tuple[int, int]:
    """The rows of A and of B in a stage."""
    if config.swapped:
        return config.block_m * traits.parts, config.block_n
    return config.block_m, config.block_n * traits.parts


def stage_bytes(traits: Traits, config: Config) -> int:
    """Operands, scales and two barriers."""
    extents = operand_extents(traits, config)
    scales = sum(
        round_up(4 * extent // segment, 16) for extent, segment in zip(extents, _segments(traits, config), strict=True)
    )
    return sum(extents) * STEP_BYTES + (scales if traits.scaled else 0) + 16


def message_bytes(config: Config) -> int:
    """The barrier for a split's sums, and the ring that tiles are dealt through."""
    return 8 + 64 * config.dealt


def _segments(traits: Traits, config: Config) -> tuple[int, int]:
    """How many of a tile's rows, and of its columns, are sure to share a scale."""
    tokens, weights = 1 if traits.uneven else traits.a.granule or 1, traits.b.granule or 1
    if traits.gate == Gate.halves:  # the second half starts at column n
        weights = gcd(weights, traits.n) if traits.n % 16 == 0 else 1
    rows, columns = (weights, tokens) if config.swapped else (tokens, weights)
    return gcd(rows, config.block_m), gcd(columns, config.block_n)


def widths(traits: Traits, config: Config) -> range:
    """Those of the kernel's wgmmas. With tokens along the columns, each tile takes the narrowest that covers it."""
    widest, column_major = config.block_n, traits.order == Order.column_major
    fixed = range(widest, widest + 1, widest)
    if not config.swapped or traits.a.mn_major:
        return fixed
    if traits.edges_known:  # the launcher divides the tokens, and other kernels have the narrower widths
        flexible = widest >= 96 and config.split == 1 and not (traits.scaled or column_major)
        return range(widest - 24, widest + 1, 8) if flexible else fixed
    if traits.grouping == Grouping.list and (column_major or traits.scaled):
        return fixed  # tiles must start on a whole piece of the output, and in FP8 several widths would spill
    if widest <= 128:
        return range(16, widest + 1, 16)
    # In 16 bits, a tile of under half the width waits on its weights anyway.
    return range(32, widest + 1, 32) if traits.scaled else range(round_up(widest // 2, 16), widest + 1, 16)
