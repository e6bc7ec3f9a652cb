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
from jitkern.gemm.problem import Grouping, Load, Traits
from jitkern.runtime.device import H100_SMS

# A tile's schedule goes with its size, so sweeps cannot tell the two apart. These are set by hand.
_HELD = ("tensor_clock", "deferred_share", "pingpong_share", "plain_share", "cramped_share")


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

    def rates_at(logs: Any) -> Rates:
        return Rates(*np.exp(logs).tolist())._replace(**{name: getattr(RATES, name) for name in _HELD})

    def residuals(logs: Any) -> Any:
        rates, parts = rates_at(logs), [0.15 * (logs - start)]
        for case in cases:
            predicted = case.predicted(rates)
            # Only the ranking matters, and most of all near the top. A case's level moves with the card's clocks.
            weights = np.maximum(case.times.min() / case.times, predicted.min() / predicted) ** 6
            errors = np.log(predicted / case.times)
            level = np.average(errors, weights=weights)
            emphasis = 1 if case.traits.grouping == Grouping.batch else 2  # the grouped cases are few
            parts += [(errors - level) * weights * emphasis, [0.5 * level]]
        return np.concatenate(parts)

    return rates_at(least_squares(residuals, start, loss="soft_l1", f_scale=0.03, max_nfev=25).x)


if __name__ == "__main__":
    swept = [case for path in sys.argv[1:] for case in read(path)]
    fitted = fit(swept)
    for name, value in fitted._asdict().items():
        print(f"{name} = {value:.3g}")
    print(f"mean regret over {len(swept)} cases: {np.mean([case.regret(fitted) for case in swept]) - 1:.1%}")
