"""A launch without its addresses, and binding one to a device so that a call only fills them in."""

import struct
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from jitkern.runtime.device import Device, Runner
from jitkern.runtime.integers import INT32_MAX, check_limit
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.parameters import Parameters
from jitkern.runtime.tensor_map import MAP_BYTES, TensorMap

# Takes a call's addresses, and launches.
Bound = Callable[[tuple[int, ...]], None]

NULL_SLOT = sys.maxsize  # past the addresses of any call, so its pointer is always null


class Launch(NamedTuple):
    """`slots` says which of a call's addresses goes into each tensor map, and then into each pointer."""

    kernel: Kernel
    blocks: int
    slots: tuple[int, ...]
    maps: tuple[TensorMap, ...]
    records: tuple[Any, ...]


def bind(launch: Launch, device: Device, given: int = NULL_SLOT) -> Bound:
    """Load the kernel and encode the descriptors. Calls bring `given` addresses, and any later one is null."""
    kernel, blocks, slots, maps, records = launch
    check_limit("the number of thread blocks", blocks, INT32_MAX)
    run, pack_into, interleave, descriptors = _size_free(device, kernel, slots, maps, given)
    fixed = (*descriptors, kernel.parameters.pack_scalars(records))
    return lambda addresses: run(blocks, pack_into, interleave(addresses + fixed))


def bind_all(launches: Sequence[Launch], device: Device, given: int = NULL_SLOT) -> Bound:
    """For launches that follow each other on the same addresses."""
    runs = [bind(launch, device, given) for launch in launches]

    def run_all(addresses: tuple[int, ...]) -> None:
        for run in runs:
            run(addresses)

    return runs[0] if len(runs) == 1 else run_all


@lru_cache(maxsize=16384)
def _size_free(
    device: Device, kernel: Kernel, slots: tuple[int, ...], maps: tuple[TensorMap, ...], given: int
) -> tuple[Runner, Callable[..., None], Callable[..., Any], list[bytes]]:
    descriptors = [_map_without_address(device, map_) for map_ in maps]
    return device.load(kernel), *_packer(kernel.parameters, slots, given), descriptors


@lru_cache(maxsize=16384)
def _map_without_address(device: Device, map_: TensorMap) -> bytes:
    # On Hopper the address is a descriptor's first word and affects no other. Writing it here saves a driver call
    # for each descriptor of each launch; a test holds the result against the driver's own.
    return device.encode(map_)[8:]


@lru_cache(maxsize=1024)
def _packer(
    parameters: Parameters, slots: tuple[int, ...], given: int
) -> tuple[Callable[..., None], Callable[..., Any]]:
    maps = parameters.maps
    pointers = "".join("Q" if slot < given else "8x" for slot in slots[maps:])
    layout = struct.Struct(f"Q{MAP_BYTES - 8}s" * maps + f"{pointers}{parameters.scalars.size}s")
    # The fixed parts are indexed from the end, so the number of addresses does not matter.
    order = [index for i in range(maps) for index in (slots[i], i - maps - 1)]
    order += [slot for slot in slots[maps:] if slot < given]
    return layout.pack_into, itemgetter(*[*order, -1])
