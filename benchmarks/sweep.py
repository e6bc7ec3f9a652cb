"""Time many configs of each product, as data for the cost model: `python -m benchmarks.sweep SUITE... --out FILE`."""

import argparse
import json
import os
import random
import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import timing
from benchmarks.draw import cases_of
from benchmarks.measure import SUITES, plan_of
from jitkern.gemm import cost
from jitkern.gemm.config import Config
from jitkern.gemm.enumeration import legal_configs
from jitkern.gemm.launch import specialise
from jitkern.gemm.problem import Load, Problem, Traits
from jitkern.runtime.device import H100_SMS
from jitkern.runtime.plan import compile_missing
from jitkern.runtime.selection import force
from jitkern.runtime.timing import Graph


def ranked_on(suite: str, spec: dict[str, Any]) -> tuple[str, Traits, Load]:
    """The operation that a case calls, and what the cost model sees of it."""
    case = SUITES[suite](**spec)
    plan = plan_of(case.contenders["jitkern"](case.inputs(torch.device("meta"))))
    assert isinstance(plan.problem, Problem)
    return plan.operation, plan.problem.traits, plan.problem.load


def candidates(traits: Traits, load: Load, count: int) -> list[Config]:
    """The model's favourites, and a draw from the runners-up in case it is wrong."""
    ranked = sorted(legal_configs(traits, load, H100_SMS), key=lambda c: cost.microseconds(traits, load, c, H100_SMS))
    runners_up = ranked[count // 2 : 3 * count]
    return ranked[: count // 2] + random.Random(str(load)).sample(runners_up, min(count // 2, len(runners_up)))


def time_configs(
    suite: str, spec: dict[str, Any], operation: str, configs: list[Config]
) -> Iterator[tuple[Config, float]]:
    case = SUITES[suite](**spec)
    trials = [
        case.contenders["jitkern"](case.inputs(torch.device("cuda"))) for _ in range(timing.input_sets(case.nbytes))
    ]
    graphs = []
    for config in configs:
        os.environ["JITKERN_KERNEL"] = force(operation, config)
        graphs.append(timing.capture([trial.call for trial in trials], microseconds=400))
    del os.environ["JITKERN_KERNEL"]
    # A pause before each replay keeps the power limit from slowing whichever configs happen to come last.
    rounds = [[_after_a_pause(graph) for graph in graphs] for _ in range(3)]
    return zip(configs, map(median, zip(*rounds, strict=True)), strict=True)


def _after_a_pause(graph: Graph) -> float:
    time.sleep(0.001)
    return timing.replay_in_turns({"": graph}, replays=1)[""]


def sweep(cases: list[tuple[str, dict[str, Any]]], count: int, out: Path) -> None:
    jobs = []
    for suite, spec in cases:
        operation, traits, load = ranked_on(suite, spec)
        jobs.append((suite, spec, operation, traits, candidates(traits, load, count)))
    compile_missing(specialise(traits, config)[0] for *_, traits, configs in jobs for config in configs)
    for suite, spec, operation, _, configs in jobs:
        times = [[*astuple(config), round(taken, 2)] for config, taken in time_configs(suite, spec, operation, configs)]
        with out.open("a") as file:
            print(json.dumps({"suite": suite, "spec": spec, "times": times}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=("dense", "contiguous", "masked", "k_grouped"))
    parser.add_argument("--configs", type=int, default=40, help="for each case")
    parser.add_argument("--out", type=Path, required=True, help="a JSON line is added for each case")
    parser.add_argument("--draw", type=int, metavar="SEED", help="seeded cases instead of workloads.json")
    options = parser.parse_args()
    chosen = [(suite, each.spec) for suite in options.suites for each in cases_of(suite, options.draw)]
    sweep(chosen, options.configs, options.out)
