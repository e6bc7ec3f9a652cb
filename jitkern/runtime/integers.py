"""Exact integer arithmetic, and the check that a value fits the field that carries it."""

from jitkern.errors import JitkernError

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def check_limit(what: str, value: int, limit: int) -> int:
    if value > limit:
        raise JitkernError(f"{what} is {value:,}, past the limit of {limit:,}")
    return value
