"""Seeded inputs, and what NumPy says that the collectives should make of them."""

import functools

import numpy as np

from harness.arrays import BFLOAT16
from hvd_tf._core.reductions import Average, Max, Min, Product, Sum

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]
_COMBINE = {Average: np.add, Sum: np.add, Min: np.minimum, Max: np.maximum, Product: np.multiply}


def reductions_for(dtype):
    if dtype == "bool":
        return [Min, Max, Product]
    return [Average, Sum, Product] + ([] if dtype.startswith("complex") else [Min, Max])


def widened(array):
    if array.dtype == BFLOAT16:
        return np.asarray(array["bfloat16"].astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def narrowed(array, dtype):
    if "bfloat16" not in str(dtype):
        return np.asarray(array).astype(dtype)
    fraction, exponent = np.frexp(np.asarray(array, np.float64))
    rounded = np.ldexp(np.rint(fraction * 256), exponent - 8).astype(np.float32)
    bits = np.asarray(rounded).view(np.uint32) >> np.uint32(16)
    return np.asarray(bits.astype(np.uint16)).view(BFLOAT16)


def values(seed, rank, shape, dtype):
    """Integers fill their range, so that sums wrap. Floats are whole, so that order is moot."""
    random = np.random.default_rng([seed, rank])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    small = random.integers(-2, 3, shape)
    if dtype.startswith("complex"):
        small = small + 1j * random.integers(-1, 2, shape)
    return narrowed(small, dtype)


def reduced(arrays, op):
    dtype = arrays[0].dtype
    with np.errstate(over="ignore"):
        total = np.asarray(functools.reduce(_COMBINE[op], map(widened, arrays)))
    if op != Average:
        return narrowed(total, dtype)
    if dtype.kind in "iu":
        count = dtype.type(len(arrays))
        return narrowed((total - np.fmod(total, count)) // count, dtype)
    return narrowed(total / len(arrays), dtype)


def adasum(arrays):
    if len(arrays) == 1:
        return np.asarray(arrays[0], np.float64)
    half = 1 << (len(arrays) - 1).bit_length() - 1
    a, b = adasum(arrays[:half]), adasum(arrays[half:])
    return sum(x * (1 - np.vdot(a, b) / (2 * np.vdot(x, x) or 1)) for x in (a, b))


def assert_matches(actual, expected, is_quotient=False):
    """Exactly, except for the rounding of an average of floats."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (actual, expected)
    if is_quotient and expected.dtype.kind not in "iu":
        epsilon = 2.0**-7 if expected.dtype == BFLOAT16 else np.finfo(expected.dtype).eps
        is_close = np.abs(widened(actual) - widened(expected)) <= 4 * epsilon
    else:
        is_close = widened(actual) == widened(expected)
    assert is_close.all(), f"{(~is_close).sum()} of {actual.size} differ:\n{actual}\n{expected}"
