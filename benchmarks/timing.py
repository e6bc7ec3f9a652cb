"""How time is taken: on the GPU as `jitkern tune` takes it, on the host by queueing short batches of calls."""

import time
from collections.abc import Mapping, Sequence
from statistics import median

import torch

from jitkern.runtime.timing import Calls, capture, input_sets, replay_in_turns, side_stream, time_in_turns

__all__ = ["capture", "input_sets", "replay_in_turns", "side_stream", "time_in_turns", "time_on_host"]


def time_on_host(contenders: Mapping[str, Sequence[Calls]]) -> dict[str, float]:
    """The median host microseconds per call, over batches. A batch must fit the launch queue: under 1,000 calls."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in zip(*contenders.values(), strict=True):
        for name, batch in zip(contenders, turn, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for call in batch:
                call()
            samples[name].append((time.perf_counter() - start) * 1e6 / len(batch))
    return {name: median(times) for name, times in samples.items()}
