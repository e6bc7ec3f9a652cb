"""Fit the GEMM cost model to sweeps: `python -m benchmarks.fit_costs FILE...` prints the rates. Needs scipy."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares  # type: ignore[import-untyped, import-not-found, unused-ignore]

from benchmarks.sweep import ranked_on
from jitkern.gemm.config import Config
from jitkern.gemm.cost import RATES, Rates, microseconds
from jitkern.gemm.problem import Load, Traits
from jitkern.runtime.device import H100_SMS


class Swept(NamedTuple):
    spec: dict[str, Any]
    traits: Traits
    load: Load
    configs: list[Config]
    times: Any

    def predicted(self, rates: Rates) -> Any:
        return np.array([microseconds(self.traits, self.load, config, H100_SMS, rates) for config in self.configs])

    def regret(self, rates: Rates) -> float:
        """The time of the model's pick over the best that was measured."""
        return float(self.times[self.predicted(rates).argmin()] / self.times.min())


def read(path: str) -> list[Swept]:
    cases = []
    for line in map(json.loads, Path(path).read_text().splitlines()):
        _, traits, load = ranked_on(line["suite"], line["spec"])
        configs, times = [Config(*row[:-1]) for row in line["times"]], np.array([row[-1] for row in line["times"]])
        cases.append(Swept(line["spec"], traits, load, configs, times))
    return cases


def fit(cases: Sequence[Swept]) -> Rates:
    start = np.log(RATES)

    def residuals(logs: Any) -> Any:
        rates, parts = Rates(*np.exp(logs).tolist()), [0.15 * (logs - start)]
        for case in cases:
            predicted = case.predicted(rates)
            # Only the ranking matters, and most of all near the top. A case's level moves with the card's clocks.
            weights = np.maximum(case.times.min() / case.times, predicted.min() / predicted) ** 6
            errors = np.log(predicted / case.times)
            level = np.average(errors, weights=weights)
            parts += [(errors - level) * weights, [0.5 * level]]
        return np.concatenate(parts)

    return Rates(*np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.03, max_nfev=25).x).tolist())


if __name__ == "__main__":
    swept = [case for path in sys.argv[1:] for case in read(path)]
    fitted = fit(swept)
    for name, value in fitted._asdict().items():
        print(f"{name} = {value:.3g}")
    print(f"mean regret over {len(swept)} cases: {np.mean([case.regret(fitted) for case in swept]) - 1:.1%}")
