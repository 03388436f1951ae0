"""Seeded training programs, which hold every allowed pair of features, against one process.

SEEDS=0:200 in the environment runs that range in place of the usual few.
"""

from unittest import mock

import pytest
import torch
from harness import covering
from harness.ranks import on

import hvd_tf.torch as hvd
from hvd_tf._core.training import combinations as table
from hvd_tf._core.training import sharding
from test_torch.test_compile import Compiler
from test_torch.test_training.programs import Program

SEEDS, SEEDS_PER_TEST = covering.seeds(table.TORCH, at_least=36), 12


@mock.patch.object(sharding, "MIN_ELEMENTS", 10)
def check(seed, compiler=None):
    """Returns the features that the program has had."""
    features = covering.features_for(table.TORCH, seed)
    with covering.Team(features - {table.PROCESS_SET} if hvd.size() == 2 else features) as team:
        program = Program(seed, features, team, is_plain=False, compiler=compiler)
        tolerance = 5e-3 if program.is_rounded else 1e-8
        try:
            actual = program.run()  # before the reference exists, whose scaler join would find
            expected = Program(seed, features, team, is_plain=True).run()
            if team.rank is not None:
                torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
        except Exception as error:
            raise AssertionError(
                f"seed {seed}, {program.options}: {' / '.join(program.log)}"
            ) from error
    return program.features()


@on("2+1")
def test_every_pair_is_refused_or_matches_one_process():
    used = [check(seed) for seed in range(len(covering.covering_set(table.TORCH)))]
    covering.assert_covered(table.TORCH, sum(hvd.allgather_object(used), []))


@on(2, "2+1")
@pytest.mark.parametrize("first", range(0, len(SEEDS), SEEDS_PER_TEST))
def test_a_generated_program_matches_one_process(first):
    for seed in SEEDS[first : first + SEEDS_PER_TEST]:
        check(seed)


@on(2)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_compiled_program_matches_one_process(seed):
    compiler = Compiler()
    check(seed, compiler)
    assert compiler.graphs


@on(2)
@pytest.mark.parametrize("row", covering.refusals(table.TORCH))
def test_a_refused_pair_is_named(row):
    def train(features, options):
        model = torch.nn.Embedding(2000, 1, sparse=table.SPARSE in features)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), **options)
        model(torch.tensor(0)).sum().backward()
        optimizer.step()

    covering.assert_refused(row, train, hvd.join, (ValueError, hvd.HorovodInternalError))
