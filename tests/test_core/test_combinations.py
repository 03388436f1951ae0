"""The table of combinations, its page, and the choice of programs that covers it."""

import itertools
import random

import pytest
from harness import covering
from harness.launch import ROOT

from hvd_tf._core.training import combinations as table
from hvd_tf._core.training.options import ReductionOptions

FRAMEWORKS = [table.V1, table.KERAS, table.TORCH]


def line(*cells):
    return f"| {' | '.join(cells)} |"


def test_the_page_has_the_tables():
    expected = [line("Feature", "How you get it", "In")]
    expected += [line(x.name, x.usage, ", ".join(x.frameworks)) for x in table.FEATURES]
    expected += [line("Pair", "In", "Why", "What to do")]
    for row in table.REFUSALS:
        pair = " with ".join(each.name for each in row.pair)
        expected += [line(pair, ", ".join(row.frameworks), row.reason, row.advice)]
    lines = (ROOT / "docs" / "combinations.md").read_text().splitlines()
    assert [x for x in lines if x.startswith("| ")] == expected, "\n".join(expected)


@pytest.mark.parametrize("row", table.REFUSALS, ids=covering.name_of)
def test_a_refusal_is_of_features_that_its_frameworks_have(row):
    assert all(set(row.frameworks) <= set(each.frameworks) for each in row.pair)
    assert not covering.are_alternatives(*row.pair)


def test_options_are_refused_just_where_the_table_says():
    alone = {
        x: covering.options_for({x}, random.Random(0), covering.Negating) for x in table.FEATURES
    }
    features = [x for x, options in alone.items() if ReductionOptions(**options).features == {x}]
    assert {table.SUM, table.PREDIVIDE, table.SHARDED} <= set(features)
    for pair in itertools.combinations(features, 2):
        options = covering.options_for(pair, random.Random(0), covering.Negating)
        if table.find_refusal(table.ALL, pair):
            with pytest.raises(ValueError) as error:
                ReductionOptions(**options)
            covering.assert_names(error.value, pair)
        elif not covering.are_alternatives(*pair):
            assert ReductionOptions(**options).features == set(pair)


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=str)
def test_a_pair_that_no_program_has_is_named(framework):
    programs = covering.covering_set(framework)
    covering.assert_covered(framework, programs)
    parted = [each - {table.JOIN} if table.GROUPS in each else each for each in programs]
    with pytest.raises(AssertionError, match="Neither generated nor refused: .*groups with join"):
        covering.assert_covered(framework, parted)
