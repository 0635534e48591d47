"""What an operator does to the numbers that pass through it. The precision policy reads these."""

from __future__ import annotations

from enum import Flag, auto


class Trait(Flag):
    NONE = 0

    # What its results are
    VIEW = auto()  # only a view of its first argument
    MOVES = auto()  # elements of its operands, unchanged
    ACCUMULATES = auto()  # as MOVES, but sums if its fourth argument is true
    BOUNDED = auto()  # of a modest size, whatever it is given
    CLAMPS = auto()  # between its second and third arguments
    GROWS = auto()  # possibly far larger than its operands
    REDUCES = auto()  # a sum, a mean or the like, over whole dimensions
    NEVER_NEGATIVE = auto()
    SCALES = auto()  # the scales of a quantization, which are never rounded
    RANDOM = auto()  # drawn anew in each call. Rounding would change their distribution.
    PRODUCT = auto()  # a matrix product, over the last dimension of its first factor
    LAYER = auto()  # sums of many products, as in a convolution

    # What it makes of a small error
    MAGNIFIES = auto()  # a large one, if the operand is large: sin, floor
    POLE = auto()  # a large one, near some value of its first argument: log, acos
    DIVIDES = auto()  # the same, of its second argument
    SAMPLES = auto()  # its second argument is coordinates

    # Which of its arguments are not ordinary operands
    TAKES_INDICES = auto()  # tensors of integers are addresses
    TAKES_SIZES = auto()  # integers are sizes or positions
    TAKES_CODES = auto()  # codes, with scales and zero points that it reads in full
    TAKES_ANY_TYPE = auto()  # float64 and complex tensors reach its own lowering
    MASK_FOURTH = auto()
    BIAS_FIRST = auto()
    BIAS_THIRD = auto()
