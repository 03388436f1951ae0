"""A seeded random mix of requests, dtypes, shapes, threads and delays. Checks every value."""

import argparse
import functools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import reference
from harness.arrays import Call

import hvd_tf as hvd
from hvd_tf._core.binding import library

THREADS = 3
KINDS = [library.ALLREDUCE] * 4 + [library.BROADCAST, library.ALLGATHER]
KINDS += [library.ALLTOALL, library.REDUCESCATTER]
# For each thread. Drawing a case costs more than running it, so long soaks reuse them.
DISTINCT_CASES = 5000
# Where tensors are: the class of a call on them, and the functions that copy them there and back.
HOST = Call, np.copy, np.asarray


class Case:
    """One collective. All ranks draw the same one from its seed."""

    def __init__(self, seed, place=HOST):
        draw = random.Random(seed)
        self.seed, (self._call, self._to_device, self._to_host) = seed, place
        self.kind = draw.choice(KINDS)
        count = 1 if self.kind == library.ALLTOALL else draw.choice([1, 1, 1, 3])
        dtypes = draw.choices(reference.DTYPES[self.kind == library.REDUCESCATTER :], k=count)
        ops = set.intersection(*(set(reference.reductions_for(dtype)) for dtype in dtypes))
        if self.kind == library.REDUCESCATTER:
            ops = {hvd.Sum, hvd.Average}
        self.options = dict(op=draw.choice(sorted(ops)), root=draw.randrange(hvd.size()))
        self.options.update(wire=draw.choice(["", "", "float16", "bfloat16"]))
        self.options.update(in_place=draw.random() < 0.3)
        if self.options["op"] == hvd.Average:  # compression rounds a quotient
            self.options["wire"] = ""
        self.is_mismatched = hvd.size() > 1 and draw.random() < 0.01
        self.inputs = [self._draw_inputs(draw, dtype) for dtype in dtypes]
        self._answers = [] if self.is_mismatched else list(map(self._expected, self.inputs))

    def _draw_inputs(self, draw, dtype):
        rows = int(2 ** draw.uniform(-1, 17 if draw.random() < 0.02 else 8))
        tail = draw.choice([(), (), (3,), (2, 2), (0,)])
        shapes = [(rows, *tail)] * hvd.size()
        if self.kind == library.ALLGATHER:
            shapes = [(draw.randint(0, rows), *tail) for _ in shapes]
        if self.kind == library.ALLTOALL:
            self._splits = [[draw.randint(0, rows) for _ in shapes] for _ in shapes]
            self.options["splits"] = self._splits[hvd.rank()]
            shapes = [(sum(splits), *tail) for splits in self._splits]
        if self.is_mismatched:
            shapes[draw.randrange(hvd.size())] += (1,)
        seed = draw.getrandbits(32)
        return [reference.values(seed, rank, shape, dtype) for rank, shape in enumerate(shapes)]

    def start(self, name):
        mine = [self._to_device(arrays[hvd.rank()]) for arrays in self.inputs]
        self.call = self._call(self.kind, mine, name, **self.options)

    def check(self):
        if self.is_mismatched:
            assert self.call.exception() and self.call.status() == library.MISMATCH, self.seed
            return
        is_quotient = self.kind in (library.ALLREDUCE, library.REDUCESCATTER)
        is_quotient &= self.options["op"] == hvd.Average
        for output, answer in zip(map(self._to_host, self.call.result()), self._answers):
            if (output.shape, output.tobytes()) != (answer.shape, answer.tobytes()):
                reference.assert_matches(output, answer, is_quotient)

    def _expected(self, arrays):
        if self.kind == library.ALLREDUCE:
            return reference.reduced(arrays, self.options["op"])
        if self.kind == library.BROADCAST:
            return arrays[self.options["root"]]
        if self.kind == library.REDUCESCATTER:
            whole = reference.reduced(arrays, self.options["op"])
            return np.array_split(whole, hvd.size())[hvd.rank()]
        if self.kind == library.ALLTOALL:
            arrays = [np.split(x, np.cumsum(s))[hvd.rank()] for x, s in zip(arrays, self._splits)]
        return np.concatenate(arrays)


class Messages:
    """A few messages of one name, between pairs that all ranks draw alike."""

    def __init__(self, draw, name, place):
        self.name, self.mine = name, []
        for _ in range(draw.choice([0, 1, 2, 6])):
            source, dest = draw.randrange(hvd.size()), draw.randrange(hvd.size())
            shape = [int(2 ** draw.uniform(-1, 19 if draw.random() < 0.2 else 8))]
            recipe = draw.getrandbits(32), source, shape, draw.choice(reference.DTYPES)
            is_mismatched = draw.random() < 0.03
            places = draw.choices([place, HOST], [4, 1], k=2)
            if hvd.rank() in (source, dest):
                self.mine.append((source, dest, places, reference.values(*recipe), is_mismatched))

    def start(self):
        self.calls = []
        for source, dest, places, array, is_mismatched in self.mine:
            if hvd.rank() == source:
                make_call, to_device, _ = places[0]
                call = make_call(library.SEND, [to_device(array)], self.name, root=dest)
                self.calls.append((call, None, None, is_mismatched))
            if hvd.rank() == dest:
                make_call, to_device, to_host = places[1]
                like = to_device(array[None] if is_mismatched else array)
                call = make_call(library.RECV, [like], self.name, root=source)
                self.calls.append((call, to_host, array, is_mismatched))

    def check(self):
        for call, to_host, array, is_mismatched in self.calls:
            call.exception()
            assert call.status() == (library.MISMATCH if is_mismatched else library.OK), self.name
            if array is not None and not is_mismatched:
                assert to_host(call.result()[0]).tobytes() == array.tobytes(), self.name


def abandon_one(name, draw, place):
    """A request that no peer will make can always be withdrawn."""
    kind = draw.choice([library.ALLREDUCE, library.SEND, library.RECV])
    make_call, to_device, _ = place
    call = make_call(kind, [to_device(np.ones(3))], name, root=draw.randrange(hvd.size()))
    call.cancel()
    assert call.exception() and call.status() == library.CANCELLED


def work(seed, count, place=HOST):
    shared, mine = random.Random(seed), random.Random(f"{seed} {hvd.rank()}")
    case_of = functools.lru_cache(maxsize=None)(functools.partial(Case, place=place))
    done = 0
    while done < count:
        burst = min(count - done, shared.choice([1, 2, 8, 40]))
        cases = [case_of(f"{seed} {i}") for i in shared.sample(range(DISTINCT_CASES), burst)]
        messages = Messages(shared, f"{seed}/0", place)
        for i in mine.sample(range(burst), burst):
            if mine.random() < 0.005:
                time.sleep(mine.expovariate(500))
            if mine.random() < 0.01 and hvd.size() > 1:
                abandon_one(f"{seed} alone {hvd.rank()}", mine, place)
            if i == 0:
                messages.start()
            cases[i].start(f"{seed}/{i}")
        for case in [*cases, messages]:
            case.check()
        done += burst
    return done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collectives", type=int)
    parser.add_argument("seed")
    arguments = parser.parse_args()
    hvd.init()
    counts = [len(range(i, arguments.collectives, THREADS)) for i in range(THREADS)]
    pool = ThreadPoolExecutor(THREADS)
    checked = sum(pool.map(work, [f"{arguments.seed}.{i}" for i in range(THREADS)], counts))
    if hvd.rank() == 0:
        print(f"{checked} collectives checked on {hvd.size()} ranks")
