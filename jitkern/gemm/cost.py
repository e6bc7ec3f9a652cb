"""Choosing a config: enumerate, filter, and rank by a model of the time."""

from collections import defaultdict
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import NamedTuple

from jitkern.gemm.config import Config
from jitkern.gemm.demand import Demand, demand
from jitkern.gemm.enumeration import legal_configs
from jitkern.gemm.problem import Load, Traits
from jitkern.runtime.device import Target
from jitkern.runtime.integers import round_up
from jitkern.runtime.settings import logger


class Rates(NamedTuple):
    """Nanoseconds on an H100, or factors where so named. `python -m benchmarks.fit_costs` fits them to rank well."""

    # A step, within an SM
    tensor_clock: float = 0.432
    shared_clock: float = 0.352
    column_scale: float = 0.873
    scale_segment: float = 3.08
    narrow_line: float = 0.261
    box: float = 62.2
    lone_step: float = 11.8  # no other warpgroup fills the pause between two steps
    chain: float = 56.8  # from a warpgroup's FP8 wgmmas to its next, besides the promotion
    promoted_column: float = 0.43
    overlapped_factor: float = 0.0556  # of the promotion
    pingpong_factor: float = 0.965
    fixed_width_factor: float = 1.06
    chosen_width_factor: float = 1.07
    pair_factor: float = 1.07
    sliver_factor: float = 0.279

    # A step, with all SMs at work. Their power lowers the clock.
    tensor_power: float = 0.0376
    line_power: float = 0.0929
    latency: float = 917  # of a load, shared by the stages in flight
    sm_line: float = 0.182
    l2_line: float = 1.38
    merged_factor: float = 0.356  # L2 merges equal requests from one group of SMs
    unmerged_factor: float = 0.0326  # more for each tile along the shorter side
    split_factor: float = 1.82  # where neighbours work on different parts of K
    paired_l2_factor: float = 0.87  # in a single wave
    turns_l2_factor: float = 1.09

    # Memory
    read_line: float = 0.0378
    reread_line: float = 0.00575
    written_line: float = 0.0164
    tma_add_factor: float = 6.12
    thread_add_factor: float = 5.25
    drift_line: float = 0.319  # over a long K, blocks that share a line drift apart, and each reads it
    drift_steps: float = 302  # at which half of that applies
    drifting_reread_factor: float = 1.29
    shallow_stages: float = 0.455  # of the ring, those that keep no load in flight
    half_idle_factor: float = 0.874  # the next kernel prefetches from the other half of the SMs
    halved_split_factor: float = 0.87  # or from beside this one's blocks
    idle_factor: float = 0.335  # lost in proportion to idle SMs
    stall_factor: float = 0.0122  # and to exposed epilogues

    # Between tiles
    tile: float = 436
    out_line: float = 1.94
    round: float = 148  # waiting for the one before
    added_round_factor: float = 0.021
    old_values: float = 2700  # loading them into registers
    float32_factor: float = 2.29  # bank conflicts
    deferred_factor: float = 0.243  # of the epilogue, which stays exposed
    hiding_steps: float = 7.78  # the mainloop that hides half of the rest
    pingpong_exposed_factor: float = 0.618
    drifting_factor: float = 1.04  # of a whole wave
    undealt_fp8_factor: float = 1.03

    # Once
    launch: float = 1580
    late_launch: float = 438  # more where the next kernel finds no room
    placed_block: float = 115  # and for each further block of a cluster, which waits for as many free SMs
    reset: float = 855
    tail_factor: float = 0.0666  # of a tile, by which uneven groups' blocks end apart
    last_line: float = 4.27
    split_line: float = 5.8


RATES = Rates()
_NEAR = 1.2


def rounded(size: int) -> int:
    """Run-time sizes are ranked in buckets, so that a new token count rarely needs a new ranking."""
    step = 16 if size <= 256 else 32 if size <= 1024 else 64 if size <= 4096 else 1 << size.bit_length() - 5
    return round_up(max(size, 1), step)


@lru_cache(maxsize=16384)
def choose(traits: Traits, load: Load, target: Target) -> Config:
    configs = target.narrow(legal_configs(traits, load, target.sms), traits, load)
    # A tile's variants differ by less than tiles do, so its first tells whether the others are worth ranking.
    variants = defaultdict(list)
    for config in configs:
        variants[config.family, config.block_m, config.block_n, config.split, config.by_turns].append(config)
    estimate = cache(partial(microseconds, traits, load, sms=target.sms))
    bar = _NEAR * min(estimate(first) for first, *_ in variants.values())
    best = min((config for alike in variants.values() if estimate(alike[0]) <= bar for config in alike), key=estimate)
    logger.info("%s at %s: %s", target.selection.operation, load, best)
    return best


def estimates(traits: Traits, load: Load, sms: int) -> dict[Config, float]:
    """The model's microseconds for each legal config, fastest first."""
    times = {config: microseconds(traits, load, config, sms) for config in legal_configs(traits, load, sms)}
    return dict(sorted(times.items(), key=itemgetter(1)))


def microseconds(traits: Traits, load: Load, config: Config, sms: int) -> float:
    return time_of(demand(traits, load, config, sms), RATES)


def time_of(need: Demand, rates: Rates) -> float:
    """Microseconds. Only arithmetic, so that fitting can pass arrays.

    Of several limits the slowest prevails, but softly, since they do not overlap perfectly: their fourth powers add.
    """
    in_sm, power, l2 = _step_in_sm(need, rates), _step_power(need, rates), _step_in_l2(need, rates)
    feed = (need.lines * rates.sm_line) ** 4 + (rates.latency / (need.stages - 1)) ** 4
    steps = need.steps * (1 + need.sliver * rates.sliver_factor) * _where(need.paired, rates.pair_factor)
    memory, conflicts = _tile_in_memory(need, rates), _where(need.wide_float32, rates.float32_factor)

    def wave(busy: float, exposed: float) -> float:
        on_sms = steps * ((in_sm + busy * power) ** 4 + (busy * l2) ** 4 + feed) ** 0.25 + exposed
        in_memory = memory * busy * (1 + (1 - busy) * rates.idle_factor) + exposed * rates.stall_factor
        return (on_sms**4 + in_memory**4) ** 0.25  # type: ignore[no-any-return]

    full = wave(need.occupancy, _exposed_epilogue(need, rates, conflicts))
    fixed = _where(need.drifting, rates.drifting_factor) * _where(need.undealt_fp8, rates.undealt_fp8_factor)
    full_waves = need.full_waves * fixed + need.uneven * rates.tail_factor
    last = need.last_lines * rates.last_line * conflicts + need.last_waits * rates.round
    last = last + need.split_lines * rates.split_line + wave(need.occupancy * need.last_wave, 0)
    late = need.crowding * rates.late_launch + (need.cluster - 1) * rates.placed_block
    launch = rates.launch + (1 - need.halved) * late + need.dealt * rates.reset
    return (launch + full_waves * full + last) / 1000


def _step_in_sm(need: Demand, rates: Rates) -> float:
    shared = need.shared_clocks * rates.shared_clock + need.column_scales * rates.column_scale
    compute = ((need.tensor_clocks * rates.tensor_clock) ** 4 + shared**4) ** 0.25
    compute = compute + need.scale_segments * rates.scale_segment + need.narrow_lines * rates.narrow_line
    compute = (
        compute * _where(need.pingpong, rates.pingpong_factor) * _where(need.fixed_width, rates.fixed_width_factor)
    )
    compute = compute * _where(need.chosen_width, rates.chosen_width_factor) + need.lone * rates.lone_step
    promotion = need.width * rates.promoted_column * _where(need.overlapped, rates.overlapped_factor)
    chain = need.promotions * (2 * need.width * rates.tensor_clock + rates.chain + promotion)
    return (compute**4 + chain**4 + (need.boxes * rates.box) ** 4) ** 0.25  # type: ignore[no-any-return]


def _step_power(need: Demand, rates: Rates) -> float:
    return need.tensor_clocks * rates.tensor_power + need.fetched_lines * rates.line_power


def _step_in_l2(need: Demand, rates: Rates) -> float:
    l2 = need.fetched_lines * rates.l2_line * _where(need.split_rereads, rates.split_factor)
    l2 = l2 * _where(need.merging > 0, rates.merged_factor + need.merging * rates.unmerged_factor)
    return (
        l2 * _where(need.paired * need.one_wave, rates.paired_l2_factor) * _where(need.by_turns, rates.turns_l2_factor)
    )


def _tile_in_memory(need: Demand, rates: Rates) -> float:
    added = _where(need.added_by_tma, rates.tma_add_factor) * _where(need.added_by_threads, rates.thread_add_factor)
    again = need.reread_lines * rates.reread_line * _where(need.drifting, rates.drifting_reread_factor)
    again = again + need.shared_lines * rates.drift_line * need.steps / (need.steps + rates.drift_steps)
    step = need.read_lines * rates.read_line + again + need.written_lines * rates.written_line * added
    step = step * (1 + rates.shallow_stages / need.stages) * _where(need.half_idle, rates.half_idle_factor)
    return need.steps * step * _where(need.halved * need.split, rates.halved_split_factor)


def _exposed_epilogue(need: Demand, rates: Rates, conflicts: float) -> float:
    unhidden = _where(need.deferred, rates.deferred_factor + rates.hiding_steps / (rates.hiding_steps + need.steps))
    exposed = need.out_lines * rates.out_line * conflicts * (need.eager_share + (1 - need.eager_share) * unhidden)
    exposed = (
        exposed + need.eager_waits * rates.round * _where(need.added_by_tma, rates.added_round_factor) + rates.tile
    )
    return exposed * _where(need.pingpong, rates.pingpong_exposed_factor) + need.added_by_threads * rates.old_values


def _where(flag: float, factor: float) -> float:
    return 1 + flag * (factor - 1)
