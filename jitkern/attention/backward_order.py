"""How attention backward's blocks of keys are split, and in which order they are drawn. See backward_steps.cuh."""

from math import isqrt
from typing import NamedTuple

from jitkern.attention.backward_config import ADD_STEPS, MOST_SHARES, Config, joins_later, unsplit_units
from jitkern.attention.problem import Problem
from jitkern.runtime.integers import INT32_MAX, ceil_div, check_limit
from jitkern.runtime.parameters import Float32, Int32

# By the queries in a step of the narrow kernel, or 0 for the wide one, and by mask, what won on an H100: the blocks of
# keys abreast for each SM, those in the final group, and whether the other groups go in reverse.
_ORDERS = {
    (128, "even"): (2, 2, False),
    (128, "causal"): (0.5, 2, True),
    (128, "grouped causal"): (1, 2, False),
    (64, "even"): (0.5, 1, False),
    (64, "causal"): (0.5, 2, True),
    (64, "grouped causal"): (1, 2, False),
    (0, "even"): (1.6, 1.6, False),
    (0, "causal"): (2, 2, False),
    (0, "grouped causal"): (2, 2, False),
}
_LONG_KEYS = 3072

# A batch of at most this many pieces for each SM, of at least this many keys, is all one group that may walk upward.
_UPWARD_WAVES, _UPWARD_KEYS = 3.5, 1024

# A packed sequence is split into pieces of about _PIECE_SHARE times an SM's share of the steps, plus _SPARE_STEPS, if
# it is longer than that by _WHOLE_STEPS. In that share, opening and closing a block of keys counts as _BLOCK_STEPS.
_PIECE_SHARE, _SPARE_STEPS, _WHOLE_STEPS, _BLOCK_STEPS = 1.1, 1, 2, 2

# Classes even out the finish, but part a sequence's blocks of keys, whose queries and sums then leave L2. So there are
# many with at most this many tiles for each SM, and otherwise none with this many KV heads of packed sequences.
_FEW_TILES, _MANY_UNITS = 24, 64
_MANY_CLASSES, _FEW_CLASSES = 8, 5

LEADERS = 256  # mirrors backward_lots.cuh


class Dealing(NamedTuple):
    """Mirrors backward_lots.cuh."""

    classes: Int32
    most_splits: Int32
    shares: Int32
    steps_per_query: Float32
    block_steps: Float32
    add_steps: Float32
    piece_share: Float32
    spare_steps: Float32
    whole_steps: Float32


class Order(NamedTuple):
    """Mirrors backward_layout.cuh."""

    lots: Int32
    unsplit: Int32
    splits: Int32
    joins_later: Int32
    strict: Int32
    abreast: Int32
    final_abreast: Int32
    reversed: Int32
    upward: Int32


class Division(NamedTuple):
    pieces: int  # blocks of keys, counting each split; of packed sequences, the most that there can be
    order: Order
    dealing: Dealing


def divide(problem: Problem, config: Config, strict: bool, sms: int) -> Division:
    sequences, splits, blocks = problem.sequences, config.splits, ceil_div(problem.k_rows, config.block_n)
    units, lots, unsplit = sequences * problem.kv_heads, 0, 0
    classes, later = _classes(problem, config, sms), joins_later(problem, config, sms)
    if problem.packed:
        pieces = min(blocks + sequences, problem.k_rows) * problem.kv_heads * splits
        shares, lots = min(pieces, MOST_SHARES * sms), classes * sequences
    else:
        unsplit = unsplit_units(problem, config, sms) if splits > 1 else 0
        shares = (units - unsplit) * blocks * splits
        pieces = unsplit * blocks + shares
    check_limit("the number of blocks of keys", pieces, INT32_MAX)

    waves, final_waves, *directions = _groups(problem, config, strict, pieces / sms)
    order = Order(lots, unsplit, splits, later, strict, int(waves * sms), int(final_waves * sms), *directions)
    costs = problem.group / config.block_m, _BLOCK_STEPS, 0 if later else ADD_STEPS
    piece = _PIECE_SHARE * problem.kv_heads / sms, _SPARE_STEPS, _WHOLE_STEPS
    return Division(pieces, order, Dealing(classes, splits, shares if splits > 1 else 0, *costs, *piece))


def _classes(problem: Problem, config: Config, sms: int) -> int:
    if problem.sequences > LEADERS:
        return 1
    if problem.tokens * problem.heads <= _FEW_TILES * config.block_m * sms:
        return _MANY_CLASSES
    return _FEW_CLASSES if problem.sequences * problem.kv_heads < _MANY_UNITS else 1


def _groups(problem: Problem, config: Config, strict: bool, all_waves: float) -> tuple[float, float, bool, bool]:
    """The waves in a group and in the final one, and whether blocks may go in reverse and walk upward."""
    mask = "even" if not problem.triangular else "causal" if problem.group == 1 else "grouped causal"
    kind = config.block_m if config.family == "narrow" else 0, mask
    waves, final_waves, is_reversed = _ORDERS[kind]
    if strict:  # every turn waits for the one before, so they must be further apart
        longest = problem.k_rows // isqrt(problem.sequences or 1) if problem.packed else problem.k_rows
        if kind == (0, "causal") and longest > _LONG_KEYS:
            return 5, 5, is_reversed, False
        return max(waves, 1), final_waves, is_reversed, False
    if kind != (64, "grouped causal"):
        return waves, final_waves, is_reversed, False

    # Each block should start about a step after the one before. Much later, and the sums between them leave L2.
    waves = 1 / min(problem.group, 8)
    if problem.packed:
        return waves, waves, False, False
    if all_waves <= _UPWARD_WAVES and problem.k_rows >= _UPWARD_KEYS:
        return waves, _UPWARD_WAVES, False, True
    return waves * config.splits, 1 if config.splits == 1 else final_waves, False, False
