"""The bitwise reductions, against NumPy."""

import numpy as np
import pytest
from harness import reference
from harness.arrays import Call, allreduce
from harness.ranks import on

import hvd_tf as hvd
from hvd_tf._core.binding import library

pytestmark = pytest.mark.legs("tf1.15", "latest")

OPS = {hvd.BitwiseAnd: np.bitwise_and, hvd.BitwiseOr: np.bitwise_or, hvd.BitwiseXor: np.bitwise_xor}


@on(2, "2+1")
def test_every_integer_and_bool():
    for dtype in ["bool", *reference.INTEGERS]:
        for count in 5, 100_003:
            arrays = [reference.values(0, rank, [count], dtype) for rank in range(hvd.size())]
            for op, combine in OPS.items():
                result = allreduce(arrays[hvd.rank()], op=op)
                reference.assert_matches(result, combine.reduce(arrays))


@on("2+1")
def test_a_joined_rank_clears_no_bit():
    if hvd.rank() < 2:
        assert allreduce([0b110, 0b011][hvd.rank()], op=hvd.BitwiseAnd) == 0b010
    Call(library.JOIN, [], answer=(library.c_int32 * 1)()).wait()


@on(2)
def test_floats_and_scale_factors_are_refused():
    for op in OPS:
        for dtype in "float16", "float32", "complex64":
            with pytest.raises(ValueError, match=f"does not apply to {dtype}. It takes integers"):
                allreduce(np.ones(2, dtype), op=op)
        with pytest.raises(ValueError, match=r"Bitwise\w+ cannot be scaled by 2 and 1"):
            allreduce(1, op=op, pre=2)
