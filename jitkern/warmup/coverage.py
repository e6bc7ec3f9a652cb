"""Every kernel that shapes can need, found with the planner that the launches use, and compiled on all cores."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from jitkern.compat.deep_gemm.spans import spans_kernel
from jitkern.errors import JitkernError
from jitkern.runtime import cache
from jitkern.runtime.device import H100_SMS
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.settings import overridden, settings
from jitkern.shapes.product import GroupedGemm
from jitkern.shapes.shape import Shape

MOST_TOKENS = 2**21


class Summary(NamedTuple):
    compiled: int
    cached: int
    bytes: int


def target_sms(asked: int | None = None) -> int:
    """The SMs to plan for: as asked, or as a call on this machine would have, or an H100's without a Hopper GPU."""
    if asked:
        return asked
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        present: int = torch.cuda.get_device_properties().multi_processor_count
        return min(settings().sms or present, present)
    return settings().sms or H100_SMS


def planning_for(shape: Shape, sms: int) -> AbstractContextManager[None]:
    """Calls that are made meanwhile are not the user's, so they are not recorded."""
    return overridden(JITKERN_SMS=min(shape.sms or sms, sms), JITKERN_RECORD="")


def token_limits(shapes: Iterable[Shape], most_tokens: int) -> dict[Shape, int]:
    """Shapes that differ only in their tokens as one. What a record has seen is covered even past the maximum."""
    limits: dict[Shape, int] = {}
    for shape in shapes:
        if (shape.tokens or 0) > MOST_TOKENS:
            raise JitkernError(f"{shape}: warm-up covers up to {MOST_TOKENS} tokens, got {shape.tokens}")
        general = shape.with_tokens(None)
        limits[general] = max(limits.get(general, most_tokens), shape.tokens or 0)
    return limits


def kernels_of(shape: Shape, most_tokens: int, sms: int) -> list[Kernel]:
    with planning_for(shape, sms):
        kernels = dict.fromkeys(shape.kernels(most_tokens))
    if isinstance(shape, GroupedGemm) and shape.form == "spans":  # DeepGEMM's interface finds the spans first
        kernels |= {spans_kernel(psum): None for psum in (False, True)}
    return list(kernels)


def compile_all(
    batches: Iterable[Iterable[Kernel]], jobs: int | None = None, report: Callable[[int, int], None] = lambda *_: None
) -> Summary:
    """Compiles each batch while the next is planned. `report` gets how many kernels are done, and how many known."""
    sizes: dict[str, int | Future[bytes]] = {}
    pool = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))

    def building() -> Iterator[Future[bytes]]:
        return (size for size in sizes.values() if isinstance(size, Future))

    def report_progress() -> None:
        report(len(sizes) - sum(not future.done() for future in building()), len(sizes))

    try:
        for batch in batches:
            for kernel in batch:
                if (name := cache.entry_name(kernel)) not in sizes:
                    cubin = cache.lookup(kernel)
                    sizes[name] = len(cubin) if cubin else pool.submit(cache.build, kernel, must_save=True)
            report_progress()
        for future in as_completed(list(building())):
            future.result()
            report_progress()
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C or an error, only those under way are finished
    compiled = sum(1 for _ in building())
    total = sum(len(size.result()) if isinstance(size, Future) else size for size in sizes.values())
    return Summary(compiled, len(sizes) - compiled, total)
