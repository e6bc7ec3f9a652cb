"""Look for faults on a GPU. Each failure names the options that repeat it.

random    compares cases with float64, into poisoned memory between guard bands
launch    only makes the calls, for `compute-sanitizer --tool memcheck` or `synccheck`
repeats   repeats cases beside a busy stream, bit for bit
threads   runs cases from eight threads
growth    makes calls of changing sizes, and watches the memory
compile   compiles the kernels of the cases on all cores, and needs no GPU
"""

import argparse
import sys
import traceback
from functools import partial
from itertools import product

import pytest
import torch

from jitkern.runtime import device as devices
from jitkern.runtime.plan import compile_missing
from jitkern.runtime.tensor_map import MAP_BYTES
from tests.campaign import runs
from tests.support import poison_empty_tensors

MOST_GROWTH = 8 << 20


class Collector:
    """A device that notes the kernels and runs none."""

    sms = devices.H100_SMS

    def __init__(self):
        self.kernels = []

    def encode(self, map_):
        return bytes(MAP_BYTES)

    def load(self, kernel):
        self.kernels.append(kernel)
        return lambda *_: None


def launch_case(family, model, request, device):
    with runs.on_sms_of(model):
        runs.draw(family, model, request, device).call()


def check_growth(call, calls):
    host, gpu = runs.measure_growth(call, calls)
    print(f"after {calls:,} calls, host memory grew by {host:,} bytes and the GPU's by {gpu:,}")
    assert host < MOST_GROWTH and gpu <= 0


def jobs(options, device):
    """Each job's name and function."""
    if options.run == "growth":
        calls = runs.growing_calls(device)
        return [(f"--only {name}", partial(check_growth, calls[name], options.calls)) for name in options.only or calls]
    families = options.only or runs.FAMILIES
    if options.run in ("repeats", "threads"):
        check = runs.check_repeats if options.run == "repeats" else runs.check_threads
        return [(f"--only {name}", partial(check, name, device, options.repeats)) for name in families]
    run = runs.check_case if options.run == "random" else launch_case
    return [
        (
            f"--only {name} --models {options.models} --first {case} --cases 1",
            partial(run, name, case % options.models, case, device),
        )
        for case, name in product(range(options.first, options.first + options.cases), families)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=("random", "launch", "repeats", "threads", "growth", "compile"))
    parser.add_argument("--only", nargs="+", help=f"of {', '.join(runs.FAMILIES)}; for growth, public functions")
    parser.add_argument("--cases", type=int, default=420, help="of each family")
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--models", type=int, default=12, help="how many sets of compiled-in choices the cases share")
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--calls", type=int, default=100_000)
    options = parser.parse_args()

    collector, patch = Collector(), pytest.MonkeyPatch()
    device = torch.device("cuda" if torch.cuda.is_available() and options.run != "compile" else "cpu")
    if options.run == "compile":
        patch.setattr(devices, "device_for", lambda where: collector)
        poison_empty_tensors(patch, 0)  # torch takes indices from tables that no kernel has written
    elif options.run != "growth":
        poison_empty_tensors(patch)
    failures, done, synchronize = 0, 0, partial(getattr(torch, device.type).synchronize, device)
    try:
        for name, job in jobs(options, device):
            try:
                job()
                synchronize()
            except (AssertionError, RuntimeError):
                failures += 1
                print(f"FAILED: python -m tests.campaign {options.run} {name}\n{traceback.format_exc(-3)}")
                synchronize()  # ends the run after a fault, which spoils the whole process
            done += 1
    finally:
        print(f"{options.run} on {device}: {failures} of {done} failed")
    if options.run == "compile":
        print(f"compiled {compile_missing(collector.kernels)} of {len(set(collector.kernels))} kernels")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
