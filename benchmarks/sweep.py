"""Time many configs of each product, to fit the cost model and to see how far its pick is from the best."""

import argparse
import json
import random
from dataclasses import astuple
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.draw import cases_of
from benchmarks.measure import SUITES, plan_of
from jitkern.gemm import cost
from jitkern.gemm.config import Config
from jitkern.gemm.launch import specialise
from jitkern.gemm.problem import Load, Problem, Traits
from jitkern.runtime.device import H100_SMS
from jitkern.runtime.plan import compile_missing
from jitkern.warmup.tuning import race


def ranked_on(suite: str, spec: dict[str, Any]) -> tuple[str, Traits, Load]:
    """The operation that a case calls, and what the cost model sees of it."""
    case = SUITES[suite](**spec)
    plan = plan_of(case.contenders["jitkern"](case.inputs(torch.device("meta"))))
    assert isinstance(plan.problem, Problem)
    return plan.operation, plan.problem.traits, plan.problem.load


def candidates(traits: Traits, load: Load, count: int | None) -> list[Config]:
    """The model's pick first, then its other favourites, and a draw from the runners-up in case it is wrong."""
    ranked = list(cost.estimates(traits, load, H100_SMS))
    if count is None:
        return ranked
    runners_up = ranked[count // 2 : 3 * count]
    return ranked[: count // 2] + random.Random(str(load)).sample(runners_up, min(count // 2, len(runners_up)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=("dense", "contiguous", "masked", "k_grouped"))
    add("--configs", type=int, help="for each case, instead of all that are legal")
    add("--draw", type=int, metavar="SEED", help="seeded cases instead of workloads.json")
    add("--every", type=int, default=1, metavar="N", help="take one case in this many")
    add("--out", type=Path, required=True, help="a JSON line is added for each case")
    options = parser.parse_args()

    jobs = []
    for workload in [each for suite in options.suites for each in cases_of(suite, options.draw)][:: options.every]:
        operation, traits, load = ranked_on(workload.suite, workload.spec)
        jobs.append((workload, operation, traits, candidates(traits, load, options.configs)))
    compile_missing(specialise(traits, config)[0] for *_, traits, configs in jobs for config in configs)

    regrets = []
    for (suite, spec, _, label, *_), operation, _, configs in jobs:
        case = SUITES[suite](**spec)
        times, finals = race(operation, [case.contenders["jitkern"](each).call for each in case.input_sets()], configs)
        regrets.append(finals[configs[0]] / min(finals.values()) - 1)
        print(f"{label}: the pick is {regrets[-1]:.1%} slower than the best of {len(configs)}", flush=True)
        rows = [[*astuple(config), round(taken, 2)] for config, taken in times.items()]
        with options.out.open("a") as file:
            print(json.dumps({"suite": suite, "spec": spec, "times": rows}), file=file)
    print(f"mean over {len(regrets)} cases: {fmean(regrets):.1%}")


if __name__ == "__main__":
    main()
