"""Checks the features that meet the levels, on hosts with unequal ranks, against NumPy."""

import numpy as np
from harness import reference
from harness.arrays import Call, allreduce

import hvd_tf as hvd
from hvd_tf._core.binding import library

LARGE = 70_001  # several slices, of which the last is short


def check_reductions(ranks, **options):
    for dtype in "int8", "float16", "bfloat16", "float64":
        for op, count in (hvd.Average, 3), (hvd.Average, LARGE), (hvd.Min, LARGE), (hvd.Sum, 3):
            inputs = {each: reference.values(0, each, count, dtype) for each in ranks}
            result = allreduce(inputs[rank], f"{dtype} {op} {count}", op=op, **options)
            expected = reference.reduced(list(inputs.values()), op)
            reference.assert_matches(result, expected, op == hvd.Average)


def check_compression_and_adasum(ranks, **options):
    inputs = {each: reference.values(1, each, LARGE, "float32") + 1 for each in ranks}
    mean = allreduce(inputs[rank], "wire", op=hvd.Average, wire="float16", **options)
    np.testing.assert_allclose(mean, np.mean(list(inputs.values()), 0), atol=4e-3)
    combined = allreduce(inputs[rank], "adasum", op=hvd.Adasum, **options)
    np.testing.assert_allclose(combined, reference.adasum(list(inputs.values())), atol=1e-4)


def check_movements(ranks, **options):
    def result(kind, mine, **more):
        return Call(kind, [mine], **options, **more).result()[0]

    place, size = ranks.index(rank), len(ranks)
    for scale in 1, 5001:
        # Some ranks give nothing.
        parts = [reference.values(2, each, each % 3 * scale, "int32") for each in ranks]
        reference.assert_matches(result(library.ALLGATHER, parts[place]), np.concatenate(parts))
        inputs = [reference.values(3, each, 13 * scale, "int32") for each in ranks]
        mine = np.array_split(reference.reduced(inputs, hvd.Sum), size)[place]
        reference.assert_matches(result(library.REDUCESCATTER, inputs[place]), mine)
        for root in 0, size // 2, size - 1:
            copy = result(library.BROADCAST, inputs[place], root=ranks[root])
            reference.assert_matches(copy, inputs[root])
    swapped = result(library.ALLTOALL, np.arange(size) + 100 * place, splits=[1] * size)
    reference.assert_matches(swapped, 100 * np.arange(size) + place)


def check_join(active):
    for count in [3, LARGE] if rank in active else []:
        inputs = {each: reference.values(4, each, count, "float16") for each in active}
        total = reference.reduced(list(inputs.values()), hvd.Sum)
        reference.assert_matches(allreduce(inputs[rank], f"sum {count}"), total)
        mean = allreduce(inputs[rank], f"mean {count}", op=hvd.Average)
        np.testing.assert_allclose(mean, total / hvd.size(), atol=2e-3)
    Call(library.JOIN, [], answer=(library.c_int32 * 1)()).wait()


hvd.init(process_sets="dynamic")
rank, everyone = hvd.rank(), list(range(hvd.size()))
most = hvd.add_process_set(everyone[1:-3] + everyone[-2:-1])  # it has another grid
for members, number in (everyone, 0), (most.ranks, most.process_set_id):
    for check in check_reductions, check_compression_and_adasum, check_movements:
        if rank in members:
            check(members, process_set=number)
hvd.remove_process_set(most)
check_join(everyone[1::3])
check_join(everyone[-1:])
print("all is well")
