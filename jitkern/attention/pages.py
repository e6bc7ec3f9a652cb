"""A paged cache as the kernels address it. See pages.cuh."""

from math import gcd
from typing import NamedTuple

from jitkern.attention.rows import Strides
from jitkern.runtime.integers import check_limit
from jitkern.runtime.parameters import Int32, Int64, Uint32


class Paging(NamedTuple):
    table_stride: Int64 = 0
    pages: Int32 = 0
    page_size: Int32 = 0
    inverse: Uint32 = 0
    capacity: Int32 = 0
    new_rows: Int32 = 0


class CacheRows(NamedTuple):
    head: Int64 = 0
    page: Uint32 = 0
    row: Uint32 = 0
    unit: Uint32 = 0


class Boxes(NamedTuple):
    """Mirrors forward_layout.cuh."""

    rows: Int32 = 0


class Cache(NamedTuple):
    """The records that the forward kernel takes."""

    paging: Paging = Paging()
    k_rows: CacheRows = CacheRows()
    v_rows: CacheRows = CacheRows()
    k_scale: Strides = Strides(0, 0, 0)
    v_scale: Strides = Strides(0, 0, 0)
    boxes: Boxes = Boxes()


def inverse(divisor: int) -> int:
    """What `divide` multiplies by."""
    return (2**32 - 1) // max(divisor, 1)


def cache_rows(name: str, strides: Strides, paging: Paging) -> CacheRows:
    """The unit is at least 16 bytes and usually a row, so only a cache of over 64 GB can reach the limit."""
    unit = gcd(strides.batch, strides.row)
    if not 0 < unit < 2**32:
        unit = gcd(unit, 2**31)
    page, row = strides.batch // unit, strides.row // unit
    last = (paging.pages - 1) * page + (paging.page_size - 1) * row
    check_limit(f"the offset of {name}'s last key, in units of {unit} bytes,", last, 2**32 - 1)
    return CacheRows(strides.head, page, row, unit)
