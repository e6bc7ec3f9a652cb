"""What a suite provides for each entry of workloads.json, and the recorded figures to hold it against."""

import csv
import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from jitkern.runtime import timing

# The contenders that are jitkern: its own calls, and its adapters under a peer's names. The rest are peers.
OURS = ("jitkern", "compat")

_FOLDER = Path(__file__).parent


class Trial(NamedTuple):
    """One contender on one input set.

    `check` takes what the first `call()` returned, raises if the result is wrong, and returns its relative error.
    The contender `jitkern` gives a `functools.partial` of a public operation, from which its kernels are planned.
    """

    call: Callable[[], Any]
    check: Callable[[Any], float]


class Case(NamedTuple):
    """`inputs` draws a new input set on a device, `meta` included. `nbytes` is how much memory one call touches."""

    nbytes: int
    inputs: Callable[[torch.device], Any]
    contenders: Mapping[str, Callable[[Any], Trial]]

    def input_sets(self) -> list[Any]:
        """On the GPU, enough to rotate over."""
        torch.cuda.empty_cache()  # of earlier cases' graphs, which a capture cannot reclaim
        torch.manual_seed(0)
        return [self.inputs(torch.device("cuda")) for _ in range(timing.input_sets(self.nbytes))]


# Takes an entry of workloads.json as keywords.
Suite = Callable[..., Case]


class Workload(NamedTuple):
    """An entry of workloads.json with its line of peers.csv."""

    suite: str
    spec: dict[str, Any]
    group: str
    label: str
    limit_us: float
    recorded_us: float | None


def workloads(suite: str) -> list[Workload]:
    found = []
    for spec in json.loads((_FOLDER / "workloads.json").read_text())[suite]:
        label = label_of(spec)
        line = _recorded()[label]
        recorded = float(line["best_us"]) if line["best_us"] else None
        found.append(Workload(suite, spec, line["group"], label, float(line["limit_us"]), recorded))
    return found


def label_of(spec: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={_spell(value)}" for name, value in spec.items())


def check_close(actual: torch.Tensor, exact: torch.Tensor, tolerance: float = 0.02) -> float:
    """Allow each element a BF16 rounding plus `tolerance` of the typical one. Returns the relative RMS error."""
    error, typical = (actual.double() - exact).abs(), exact.square().mean().sqrt()
    wrong = int((~(error <= exact.abs() * 2**-7 + typical * tolerance)).sum())
    if wrong:
        raise AssertionError(f"{wrong} of {exact.numel()} sampled elements are wrong")
    return float(error.square().mean().sqrt() / typical)


@cache
def _recorded() -> dict[str, dict[str, str]]:
    return {line["case"]: line for line in csv.DictReader((_FOLDER / "peers.csv").read_text().splitlines())}


def _spell(value: object) -> str:
    if not isinstance(value, list):
        return str(value)
    if not isinstance(value[0], list):
        return f"{len(value)}:{sum(value)}"
    return str(value).replace(", ", "x") if len(value) < 3 else _spell([length for _, length in value])
