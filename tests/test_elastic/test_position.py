"""Which loops may go on from a survivor's step. Each gets a step, and the global step it reads."""

import collections
import itertools
import logging
import sys
import threading
import time
import types

import numpy as np
import pytest

from hvd_tf._core.restarts import position
from hvd_tf._core.restarts.handover import Obstacle

pytestmark = pytest.mark.legs("tf1.15", "latest")  # the oldest Python and the newest

DATA = np.arange(200.0).reshape(10, 20)


def batches():
    while True:
        for row in range(10):
            yield DATA[row]


def follows(step, start):
    since, log = time.time(), logging.getLogger("follows")
    for number in range(start, 9):
        epoch, rate = number // 3, 0.9**number
        step(x=DATA[number, :2], rate=rate)
        log.debug("%s %s", epoch, time.time() - since)
        since = time.time()


def follows_in_a_while(step, start):
    state = {"deep": [start]}
    while state["deep"][0] < 9:
        step()
        state["deep"][0] += 1


def reads_an_endless_generator(step, start):
    source = batches()
    for _ in range(start, 9):
        batch = next(source)
        step(x=batch, is_training=True)


def counts_in_a_for(step, start):
    for _ in range(9):
        step()


def counts_what_is_left(step, start):
    for _ in range(9 - start):
        step()


def starts_its_epoch_again(step, start):
    for _epoch in range(start // 3, 3):
        for _batch in range(3):
            step()


def goes_through_batches(step, start):
    for _ in "abcdefghi":
        step()


def takes_so_many_more(step, start):
    for _ in range(start, start + 9):
        step()


def breaks_after_so_many_more(step, start):
    end = start + 9
    for number in itertools.count(start):
        if number == end:
            break
        step()


def feeds_a_number_from_a_generator(step, start):
    source = batches()
    for _ in range(start, 9):
        step(x=next(source), rate=0.1)


def counts_in_a_float(step, start):
    epoch = 0.0
    while epoch < 3:
        step()
        epoch += 0.25


def counts_under_a_second_name(step, start):
    nest = [{"count": 0}]
    for _ in range(start, 9):
        step()
        inner = nest[0]
        inner["count"] += 1


def counts_with(make, advance):
    def loop(step, start):
        counter = make()
        for _ in range(start, 9):
            step()
            advance(counter)

    return loop


def halves():
    rate = 1
    while True:
        yield rate
        rate /= 2


def two_epochs():
    for data in [DATA] * 2:
        yield from data


def closure():
    count = 0

    def advance():
        nonlocal count
        count += 1

    return advance


class Slotted:
    __slots__ = ["count"]

    def __init__(self):
        self.count = 0

    def advance(self):
        self.count += 1


class Odd(list):
    def __len__(self):
        raise RuntimeError


def with_class_attribute():
    return type("Counted", (), {"count": 0})()


def nested():
    return types.SimpleNamespace(a=[0, {"b": Slotted()}])


def verdict(loop, is_after_step):
    """The loop is lost at step 5, and runs again with 5 as its global step."""

    def run(start, found):
        def step(**feeds):
            arrays = {name: np.asarray(value) for name, value in feeds.items()}
            first = found[0] if found else None
            found.append(position.at(sys._getframe(1), arrays, ignored=[step, found], first=first))

        # In a thread, whose stack has none of pytest's loops.
        thread = threading.Thread(target=loop, args=(step, start))
        thread.start()
        thread.join()
        return found

    before, after = run(0, []), run(5, [])
    try:
        if is_after_step:
            lost = before[4]._replace(numbers={})
            wanted = position.expected_nearby(before[0], before[1], lost, [0, 1])
        else:
            wanted = position.expected(before[0], before[5])
        return position.difference(wanted, after[0])
    except Obstacle as obstacle:
        return str(obstacle)


LOOPS = {
    "follows": (follows, None),
    "while": (follows_in_a_while, None),
    "input": (reads_an_endless_generator, None),
    "for": (counts_in_a_for, "`_` in counts_in_a_for of test_position.py would be 0, not 5"),
    "left": (counts_what_is_left, "has moved: `start`"),
    "epoch": (starts_its_epoch_again, "`_batch`"),
    "batches": (goes_through_batches, "keeps its place in Python"),
    "more": (takes_so_many_more, "has moved: `start`"),
    "break": (breaks_after_so_many_more, "has moved: `end`"),
    "fed number": (feeds_a_number_from_a_generator, "`source"),
    "float": (counts_in_a_float, "`epoch`"),
    "alias": (counts_under_a_second_name, "`nest.0.count`"),
    "generator": (counts_with(halves, next), "`counter"),
    "finite generator": (counts_with(two_epochs, next), "cannot be read"),
    "itertools": (counts_with(itertools.count, next), "`counter"),
    "iterator": (counts_with(lambda: iter(range(99)), next), "`counter"),
    "closure": (counts_with(closure, lambda x: x()), "`counter.count`"),
    "deep": (counts_with(nested, lambda x: x.a[1]["b"].advance()), "`counter.a.1.b"),
    "method": (counts_with(lambda: Slotted().advance, lambda x: x()), "`counter.self"),
    "length": (counts_with(list, lambda x: x.append(None)), "would be <0 items>"),
    "new key": (counts_with(collections.Counter, lambda x: x.update("a")), "<0 items>"),
    "array": (counts_with(lambda: np.zeros(2), lambda x: np.add(x, 1, x)), "`counter`"),
    "odd": (counts_with(Odd, id), "cannot be read"),
    "class": (
        counts_with(with_class_attribute, lambda x: setattr(type(x), "count", x.count + 1)),
        "`counter.__class__.count`",
    ),
}


@pytest.mark.parametrize("is_after_step", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_that_counts_in_python_is_told_apart(name, is_after_step):
    loop, words = LOOPS[name]
    found = verdict(loop, is_after_step)
    assert words in str(found) if words else found is None, found
