"""Elastic TensorFlow and Keras, through the alias."""

import pytest
from harness import elastic
from harness.legs import on_leg

pytestmark = pytest.mark.legs("tf1.15", "latest")


@pytest.mark.parametrize("kind", ["tensorflow", "keras", on_leg("sharded keras", "latest")])
def test_a_script_grows_and_loses_rank_0(tmp_path, kind):
    elastic.check_framework(tmp_path, kind)
