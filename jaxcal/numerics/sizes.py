"""Integer arithmetic for the sizes of blocks."""

import math


def ceil_div(count: int, size: int) -> int:
    """The number of blocks of `size` that hold `count` items."""
    return (count + size - 1) // size


def power_of_two_below(number: float) -> int:
    """The greatest power of two up to `number`, and at least 1."""
    return 2 ** math.floor(math.log2(max(number, 1)))


def power_of_two_above(number: float) -> int:
    return 2 ** math.ceil(math.log2(max(number, 1)))
