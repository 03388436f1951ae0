"""The warning for a framework that is newer than any that has been tested."""

import warnings
from unittest import mock

import pytest
from harness.ranks import on
from versions.releases import RELEASES

import hvd_tf as hvd
from hvd_tf._core import tested_versions


@pytest.mark.parametrize("framework, prefix", [("TensorFlow", "tf"), ("PyTorch", "torch")])
def test_the_newest_is_the_last_that_is_checked(framework, prefix):
    numbers = [name[len(prefix) :] for name in RELEASES if name.rstrip("0123456789.") == prefix]
    assert max(map(tested_versions.minor_release, numbers)) == tested_versions.NEWEST[framework]


@on(2)
@pytest.mark.parametrize(
    "version, is_newer",
    [("2.9.3", False), ("2.16.9+cpu", False), ("2.17.0a0+git1f", True), ("3.0.0-rc1", True)],
)
def test_only_rank_0_warns_and_only_of_a_newer_release(version, is_newer):
    newest = mock.patch.dict(tested_versions.NEWEST, PyTorch=(2, 16))
    with newest, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tested_versions.note("PyTorch", version)
        tested_versions.warn_on_rank_0()  # as a second init would
    expected = f"hvd_tf has been tested up to PyTorch 2.16, but this is {version}. "
    count = int(is_newer and hvd.rank() == 0)
    assert [str(each.message).startswith(expected) for each in caught] == [True] * count
