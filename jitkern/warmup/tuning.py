"""Timing a product's legal configs on this GPU, and storing a winner that is clearly faster and right."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from jitkern.fp8 import Fp8
from jitkern.gemm.config import Config
from jitkern.gemm.launch import specialise
from jitkern.runtime import cache, timing, tuned
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.selection import force
from jitkern.runtime.settings import overridden
from jitkern.shapes.product import GroupedGemm, Product
from jitkern.shapes.tensors import META, Tensors, matrices_in
from jitkern.warmup.coverage import planning_for, sms_for
from jitkern.warmup.verify import error_of, tolerance_of

LEAST_GAIN = 1.02  # repeated timings differ by about this much

_EXPERTS_PER_TOKEN = 8
_FINALISTS = 4
_MOST_INPUT_SETS = 256
_CHECKED_GROUPS = 4  # the reference widens all of b to float32, and a kernel does not depend on the number of groups


class Trial(NamedTuple):
    """`configs` starts with the one that is chosen now."""

    shape: Product
    sms: int
    configs: list[Config]

    @property
    def kernels(self) -> list[Kernel]:
        traits, _ = self.shape.ranked_on()
        return [specialise(traits, config)[0] for config in self.configs]

    @property
    def nbytes(self) -> int:
        call = self.shape.call(META)
        matrices = matrices_in([*call.args, *call.keywords.values()])
        return sum((each.values if isinstance(each, Fp8) else each).nbytes for each in matrices)


class Outcome(NamedTuple):
    before: float  # microseconds
    after: float
    config: Config
    verdict: str  # kept, stored or wrong


def trials(shapes: Iterable[Product], counts: Sequence[int], sms: int, most_configs: int | None) -> list[Trial]:
    """One for each bucket of tokens. A shape that names no count is tried at `counts`."""
    found: dict[object, Trial] = {}
    for general in shapes:
        for shape in [general] if general.tokens else map(general.with_tokens, _counts_for(general, counts)):
            own_sms = sms_for(shape, sms)
            with planning_for(shape, sms):
                current: Any = shape.plan().config
            others = [config for config in shape.configs(own_sms) if config != current]
            key = shape.operation, own_sms, shape.ranked_on()
            found.setdefault(key, Trial(shape, own_sms, [current, *others][:most_configs]))
    return list(found.values())


def run(trial: Trial, device: torch.device) -> Outcome:
    shape, sms, (current, *_) = trial
    with planning_for(shape, sms):
        sets = min(timing.input_sets(trial.nbytes), _MOST_INPUT_SETS)
        tensors = Tensors(device)
        calls = [shape.call(tensors) for _ in range(sets)]
        _, times = race(shape.operation, calls, trial.configs)
        del calls
        best = min(times, key=times.__getitem__)
        if times[current] <= LEAST_GAIN * times[best]:
            return Outcome(times[current], times[current], current, "kept")
        outcome = partial(Outcome, times[current], times[best], best)
        few = replace(shape, groups=min(shape.groups, _CHECKED_GROUPS)) if isinstance(shape, GroupedGemm) else shape
        with overridden(JITKERN_KERNEL=force(shape.operation, best)):
            if not error_of(few, device) <= tolerance_of(few):
                return outcome("wrong")
    comment = f"{times[best]:.1f} us, was {times[current]:.1f}"
    tuned.store(cache.written_folder(), best, comment, shape.operation, sms, *shape.ranked_on())
    return outcome("stored")


def race(
    operation: str, calls: timing.Calls, configs: Sequence[Config]
) -> tuple[dict[Config, float], dict[Config, float]]:
    """Rough microseconds for all configs, and careful ones for the first and the fastest few."""
    rough = measure(operation, calls, configs, 400, 3)
    # The least of many noisy times is too low, so the best few are measured afresh.
    finalists = list(dict.fromkeys([configs[0], *sorted(rough, key=rough.__getitem__)[:_FINALISTS]]))
    return rough, measure(operation, calls, finalists, timing.GRAPH_MICROSECONDS, timing.REPLAYS)


def measure(
    operation: str, calls: timing.Calls, configs: Sequence[Config], microseconds: float, replays: int
) -> dict[Config, float]:
    torch.cuda.empty_cache()  # of earlier graphs, which a capture cannot reclaim
    graphs = {}
    for config in configs:
        with overridden(JITKERN_KERNEL=force(operation, config)):
            graphs[str(config)] = timing.capture(calls, microseconds)
    return dict(zip(configs, timing.replay_in_turns(graphs, replays).values(), strict=True))


def _counts_for(shape: Product, counts: Sequence[int]) -> Sequence[int]:
    """The groups share the tokens, so few of them get the larger counts."""
    if not isinstance(shape, GroupedGemm):
        return counts
    return [count for count in counts if count * shape.groups <= _EXPERTS_PER_TOKEN * max(counts)] or [min(counts)]
