"""Running the suites' cases: compiling ahead, then checking and timing each contender."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

import jitkern
from benchmarks import attention, decode, dense, experts, grouped, timing
from benchmarks.case import Case, Suite, Trial, Workload
from benchmarks.report import Row
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.plan import compile_missing

SUITES: dict[str, Suite] = {
    "dense": dense.dense,
    "contiguous": grouped.contiguous,
    "masked": grouped.masked,
    "k_grouped": grouped.k_grouped,
    "attention": attention.attention,
    "varlen": attention.varlen,
    "decode": decode.decode,
    "experts": experts.experts,
    "experts_fp8": experts.experts,
}

# These compile at their first call and have no way to plan ahead.
_COMPILED_BY_RUNNING = ("deepgemm", "dg_masked", "compat")


def case_of(workload: Workload) -> Case:
    return SUITES[workload.suite](**workload.spec)


def plan_of(trial: Trial) -> jitkern.Plan:
    assert isinstance(trial.call, partial)
    return jitkern.plan(trial.call.func, *trial.call.args, **trial.call.keywords)


def compile_jitkern(workloads: Sequence[Workload]) -> int:
    """Compile on all cores, without a GPU. What fails here fails again, and is reported, when it is measured."""
    kernels: list[Kernel] = []
    for case in map(case_of, workloads):
        with contextlib.suppress(Exception):
            kernels += plan_of(case.contenders["jitkern"](case.inputs(torch.device("meta")))).kernels
    with contextlib.suppress(jitkern.CompileError):
        compile_missing(kernels)
    return len(set(kernels))


def compile_by_running(workloads: Sequence[Workload], skip: Collection[str]) -> None:
    """Fill the contenders' disk caches from a process per core. Forks, so it must precede any use of CUDA."""
    jobs = [
        (workload, name)
        for name in _COMPILED_BY_RUNNING
        for workload in workloads
        if name not in skip and name in case_of(workload).contenders
    ]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        futures = [pool.submit(_call_once, *job) for job in jobs]
    if errors := [error for future in futures if (error := future.exception())]:
        print(f"{len(errors)} of {len(jobs)} cases did not precompile; the first: {errors[0]!r:.400}", flush=True)


def measure(workload: Workload, skip: Collection[str]) -> Row:
    """A contender that raises or is wrong loses its own cell. A fault that ends the CUDA context ends the run."""
    case, row = case_of(workload), Row(workload)
    sets = case.input_sets()
    trials, graphs = {}, {}
    for name, contender in case.contenders.items():
        if name in skip:
            continue
        try:
            trials[name] = _checked_trials(name, contender, sets, row)  # kept, since a graph holds no tensor alive
            graphs[name] = timing.capture([trial.call for trial in trials[name]])
        except Exception as error:
            row.failures[name] = f"{type(error).__name__}: {error}"
            print(f"{name} failed on {workload.label}: {row.failures[name][:400]}", flush=True)
            torch.cuda.synchronize()
    row.microseconds = timing.replay_in_turns(graphs)
    return row


def _checked_trials(name: str, contender: Callable[[Any], Trial], sets: Sequence[Any], row: Row) -> list[Trial]:
    trials = [contender(inputs) for inputs in sets]
    if name == "jitkern":
        row.config = str(plan_of(trials[0]).config)
    row.errors[name] = trials[0].check(trials[0].call())
    return trials


def _call_once(workload: Workload, name: str) -> None:
    case = case_of(workload)
    try:
        case.contenders[name](case.inputs(torch.device("cuda"))).call()
    except Exception as error:  # DeepGEMM's cannot be pickled, which would end the whole pool
        raise RuntimeError(str(error)) from None
    torch.cuda.empty_cache()  # the processes share one GPU's memory
