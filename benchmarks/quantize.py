"""quantize beside a copy of as many bytes, and beside the same cast in torch: `python -m benchmarks.quantize`."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch

import jitkern
from benchmarks.grouped import group_sizes
from benchmarks.timing import input_sets, time_in_turns, time_on_host
from jitkern.fp8 import Block
from jitkern.reference import quantize as reference

MOST_INPUT_SETS = 256

# Rows and columns of a BF16 input, the block, and how many groups.
CASES: list[tuple[int, int, Block, int]] = [
    (16, 7168, (1, 128), 0),
    (512, 7168, (1, 128), 0),
    (8192, 7168, (1, 128), 0),
    (8192, 2880, (1, 128), 0),
    (8192, 7168, (128, 1), 0),
    (32768, 2048, (128, 1), 128),
    (8192, 7168, (128, 128), 0),
    (16, 7168, (1, None), 0),
    (8192, 7168, (1, None), 0),
    (16384, 2048, (1, None), 0),
    (2048, 28672, (1, None), 0),
    (8192, 7168, (None, 1), 0),
    (8192, 7168, (None, None), 0),
]


def measure(rows: int, columns: int, block: Block, groups: int) -> dict[str, float]:
    """GPU microseconds for each contender. The copy reads and writes three bytes an element in all, like the cast."""
    offsets = None
    if groups:
        ends = list(accumulate(group_sizes(groups, rows // groups)))
        rows, offsets = ends[-1], torch.tensor(ends, dtype=torch.int32, device="cuda")
    nbytes = 3 * rows * columns
    count = min(input_sets(2 * rows * columns) + 1, MOST_INPUT_SETS)
    inputs = torch.randn(count, rows, columns, dtype=torch.bfloat16, device="cuda")
    ours, plain = (partial(cast, block=block, offsets=offsets) for cast in (jitkern.quantize, reference.quantize))
    if not torch.equal(ours(inputs[0]).dequantize(), plain(inputs[0]).dequantize()):
        raise AssertionError(f"block {block} differs from the reference")

    # Results are kept, or every call would write to the same memory and find it in L2.
    kept: dict[int, jitkern.Fp8] = {}
    sources = inputs.view(count, -1).view(torch.int32)[:, : nbytes // 8]
    return time_in_turns(
        {
            "jitkern": [partial(lambda i: kept.update({i: ours(inputs[i])}), i) for i in range(count)],
            "copy": [partial(torch.empty_like(source).copy_, source) for source in sources],
            "torch": [partial(plain, x) for x in inputs[:4]],
        }
    )


def main() -> None:
    print("| Input | Block | Groups | jitkern, µs | Copy, µs | torch, µs | Share of copy speed |\n" + "|---" * 7 + "|")
    for rows, columns, block, groups in CASES:
        times = measure(rows, columns, block, groups)
        cells = " | ".join(f"{time:.1f}" for time in times.values())
        print(f"| {rows} x {columns} | {block} | {groups or ''} | {cells} | {times['copy'] / times['jitkern']:.2f} |")
    x = torch.randn(16, 7168, dtype=torch.bfloat16, device="cuda")
    calls: dict[str, Callable[[], object]] = {
        "quantize": partial(jitkern.quantize, x),
        "x.to(float8)": partial(x.to, torch.float8_e4m3fn),
    }
    for name, time in time_on_host({name: [[call] * 200] * 9 for name, call in calls.items()}).items():
        print(f"\nHost cost of {name}: {time:.1f} µs")


if __name__ == "__main__":
    main()
