"""Time on the GPU, taken by replaying CUDA graphs: for `jitkern tune` and the benchmarks."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from statistics import median
from typing import NamedTuple

import torch

Calls = Sequence[Callable[[], object]]

ROTATION_BYTES = 200_000_000  # four times the H100's L2 cache
GRAPH_MICROSECONDS = 2000
REPLAYS = 7


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: int


def input_sets(nbytes: int) -> int:
    """How many sets of tensors to rotate over, so that no call finds its operands in the cache."""
    return ROTATION_BYTES // nbytes + 1


@cache
def side_stream() -> torch.cuda.Stream:
    """Where graphs are captured. A backward pass can be captured only if its forward ran here."""
    return torch.cuda.Stream()


def time_in_turns(contenders: Mapping[str, Calls]) -> dict[str, float]:
    """GPU microseconds per call. Each contender brings one callable per input set."""
    return replay_in_turns({name: capture(calls) for name, calls in contenders.items()})


def capture(calls: Calls, microseconds: float = GRAPH_MICROSECONDS) -> Graph:
    """Back-to-back calls for about this long, in whole rounds over the input sets."""
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream()):
        calls[0]()  # libraries set up each stream at its first call
        one_round = _record(calls)
        round_time = replay_in_turns({"": one_round}, replays=1)[""] * len(calls)
        rounds = round(microseconds / round_time)
        return _record([*calls] * rounds) if rounds > 1 else one_round


def replay_in_turns(graphs: Mapping[str, Graph], replays: int = REPLAYS) -> dict[str, float]:
    """The median microseconds per call. Taking turns gives every contender the same clocks and temperature."""
    for graph in graphs.values():
        graph.graph.replay()  # the first replay uploads the graph
    turns = [{name: _timed_replay(graph) for name, graph in graphs.items()} for _ in range(replays)]
    torch.cuda.synchronize()
    return {
        name: median(start.elapsed_time(end) for start, end in (turn[name] for turn in turns)) * 1e3 / graph.calls
        for name, graph in graphs.items()
    }


def _record(calls: Calls) -> Graph:
    # Not torch.cuda.graph, which empties the allocator's cache at each capture.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return Graph(graph, len(calls))


def _timed_replay(graph: Graph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.graph.replay()
    end.record()
    return start, end
