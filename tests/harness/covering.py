"""Chooses the features of generated programs, from the table of combinations."""

import functools
import itertools
import os
import random

import numpy as np
import pytest

import hvd_tf as hvd
from hvd_tf._core.reductions import Adasum, Average, Max, Sum
from hvd_tf._core.training import combinations as table
from hvd_tf._core.training.combinations import features_of
from hvd_tf._core.training.low_rank import LowRank
from hvd_tf._core.training.options import ReductionOptions

# A feature that does nothing without another.
NEEDS = {table.AVERAGED_PASSES: table.ACCUMULATION}
WORDS = {
    table.SUM: "not Sum",
    table.ADASUM: "Adasum",
    table.OTHER_OP: "Max",
    table.LOW_RANK: "low_rank",
    table.LOCAL_STEPS: "sync_every",
    table.PREDIVIDE: "gradient_predivide_factor",
    table.ACCUMULATION: "backward_passes_per_step",
    table.AVERAGED_PASSES: "average_aggregated_gradients",
    table.SPARSE: "is sparse",
    table.SHARDED: "sharded=True",
    table.EAGER: "eager",
    table.XLA: "XLA",
    table.JOIN: "join()",
}
MOST_FEATURES = 9  # in one program of a covering set. With more, they hide each other's paths


def completed(features):
    return frozenset(features).union(NEEDS[each] for each in features if each in NEEDS)


def are_alternatives(first, second):
    return bool(first.choice) and first.choice == second.choice


def go_together(framework, features):
    features = completed(features)
    if any(are_alternatives(*pair) for pair in itertools.combinations(features, 2)):
        return False
    return table.find_refusal(framework, features) is None


def allowed_pairs(framework):
    pairs = itertools.combinations(features_of(framework), 2)
    return [frozenset(pair) for pair in pairs if go_together(framework, pair)]


@functools.lru_cache()
def covering_set(framework):
    """A few sets of features that hold every allowed pair. Each grows by what covers most."""
    missing, programs = allowed_pairs(framework), []
    while missing:
        chosen = completed(missing[0])
        while len(chosen) < MOST_FEATURES:
            larger = [completed({*chosen, x}) for x in features_of(framework) if x not in chosen]
            larger = [each for each in larger if go_together(framework, each)]
            # The first of equals wins, so a feature that would cover nothing more stays out.
            best = max([chosen, *larger], key=lambda each: sum(pair <= each for pair in missing))
            if best == chosen:
                break
            chosen = best
        programs.append(chosen)
        missing = [pair for pair in missing if not pair <= chosen]
    return programs


def some_of(framework, features, draw, chance):
    """A random choice among the features, which goes together."""
    chosen = frozenset()
    for each in draw.sample(sorted(features), len(features)):
        if draw.random() < chance and go_together(framework, {*chosen, each}):
            chosen = completed({*chosen, each})
    return chosen


def features_for(framework, seed):
    """The first seeds are the covering set, and the later ones draw their features."""
    if seed < len(covering_set(framework)):
        return covering_set(framework)[seed]
    return some_of(framework, features_of(framework), random.Random(f"features {seed}"), 0.35)


def seeds(framework, at_least=0):
    """Those of the covering set. SEEDS=0:200 in the environment gives that range instead."""
    usual = f"0:{max(len(covering_set(framework)), at_least)}"
    return range(*map(int, os.environ.get("SEEDS", usual).split(":")))


def cases(framework, legs, with_process_set, has_xla=True):
    """Parameters for a test of seeds. In CI the legs take turns, since a program costs seconds."""
    found = []
    for seed in seeds(framework):
        features = features_for(framework, seed)
        if (table.PROCESS_SET in features) == with_process_set:
            needs_xla = table.XLA in features
            able = [leg for leg in legs if leg != "tf1.15" or not needs_xla]
            marks = [
                pytest.mark.legs(able[len(found) % len(able)]),
                pytest.mark.skipif(needs_xla and not has_xla, reason="1.15 has no jit_compile"),
            ]
            found.append(pytest.param(seed, marks=marks))
    return found


def assert_covered(framework, used):
    """`used` has, for each program, the features that it does have."""
    missing = [pair for pair in allowed_pairs(framework) if not any(pair <= x for x in used)]
    names = [" with ".join(sorted(each.name for each in pair)) for pair in missing]
    assert not names, f"Neither generated nor refused: {', '.join(names)}"


def name_of(refusal):
    return " with ".join(each.name for each in refusal.pair)


def refusals(framework):
    """Parameters for a test of the framework's rows, by their index."""
    rows = [(i, x) for i, x in enumerate(table.REFUSALS) if framework[0] in x.frameworks]
    return [pytest.param(i, id=name_of(row)) for i, row in rows]


def assert_refused(row, train, join, errors):
    """`train(features, options)` takes one step. With `join` in the pair, only rank 1 calls it."""
    pair = table.REFUSALS[row].pair
    if table.JOIN not in pair or hvd.rank() == 1:
        with pytest.raises(errors) as error:
            train(pair, options_for(pair, random.Random(0), Negating))
        assert_names(error.value, pair)
    if table.JOIN in pair:
        join()


def assert_names(error, pair):
    """The error must name both features, by the words that a script has for them."""
    for feature in pair:
        assert WORDS[feature] in str(error), f"{feature.name} is not named in: {error}"


class Negating:
    """A compressor of the user's own, which loses nothing."""

    @staticmethod
    def compress(tensor):
        return tensor * -2, -0.5

    @staticmethod
    def decompress(tensor, factor):
        return tensor * factor


class OneRow(LowRank):
    """Takes every tensor for a single row, so that rank 1 loses nothing."""

    def matrix_shape(self, shape):
        return (1, int(np.prod(shape))) if len(shape) > 1 else None


def options_for(features, draw, fp16):
    """Arguments for `DistributedOptimizer`, less the process set, which must be registered."""
    ops = {table.SUM: Sum, table.ADASUM: Adasum, table.OTHER_OP: Max}
    options = dict(
        op=next((op for feature, op in ops.items() if feature in features), Average),
        backward_passes_per_step=draw.choice([2, 2, 3]) if table.ACCUMULATION in features else 1,
    )
    # Negating commutes with Sum, Average and Adasum only.
    compressors = [fp16] + [Negating] * (table.OTHER_OP not in features)
    for feature, name, values in [
        (table.COMPRESSION, "compression", compressors),
        (table.LOW_RANK, "compression", [OneRow(1)]),
        (table.LOCAL_STEPS, "sync_every", [2, 3]),
        (table.PREDIVIDE, "gradient_predivide_factor", [4, 0.5]),
        (table.AVERAGED_PASSES, "average_aggregated_gradients", [True]),
        (table.GROUPS, "groups", [1, 2]),
        (table.SPARSE_AS_DENSE, "sparse_as_dense", [True]),
        (table.SHARDED, "sharded", [True]),
    ]:
        if feature in features:
            options[name] = draw.choice(values)
    return options


def features_in(options, others):
    """What a program has: the features of its options, and the `others` that map to true."""
    alone = (ReductionOptions(**{name: value}).features for name, value in options.items())
    return frozenset().union(*alone, (feature for feature, used in others.items() if used))


class Team:
    """The ranks that train together: all, or a process set that leaves out one rank of "2+1"."""

    def __init__(self, features):
        self._is_process_set = table.PROCESS_SET in features
        # Only ranks of one host have shares. Otherwise no rank keeps its number in the set.
        outsider = hvd.size() - 1 if table.SHARDED in features else 0
        self.ranks = [r for r in range(hvd.size()) if r != outsider or not self._is_process_set]
        self.size, self.root = len(self.ranks), self.ranks[0]
        self.rank = self.ranks.index(hvd.rank()) if hvd.rank() in self.ranks else None
        self.process_set = hvd.global_process_set

    def __enter__(self):
        if self._is_process_set:
            self.process_set = hvd.add_process_set(self.ranks)
        return self

    def __exit__(self, error, *_):
        if self._is_process_set and not error:  # after an error, the other ranks may never come
            hvd.remove_process_set(self.process_set)
