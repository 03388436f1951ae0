"""Which tests run in which environment of scripts/test."""

import pytest

from harness.launch import TESTS

_WITH_TENSORFLOW = ("tf1.15", "tf2.15", "latest")
# openmpi5 has no framework. It checks the engine and the launcher on that library.
LEGS = (*_WITH_TENSORFLOW, "torch", "openmpi5")
# The legs that have what a file or a folder imports. The rest of the tests need TensorFlow's.
_IMPORTABLE_ON = {
    "test_torch": ["torch"],
    "test_ray": ["torch"],
    "test_spark": ["torch"],
    "test_lightning": ["torch"],
    "test_tensorflow/test_ray.py": ["latest"],
    "test_package/test_interface.py": ["latest", "torch"],
    "test_package/test_old_torch_names.py": ["torch"],
    "test_package/test_newer_release.py": [*_WITH_TENSORFLOW, "torch"],
    "test_elastic/test_torch.py": ["torch"],
    "test_launcher": [*_WITH_TENSORFLOW, "openmpi5"],
    "test_core/test_bootstrap": [*_WITH_TENSORFLOW, "openmpi5"],
}


def _importers(path):
    for name, legs in _IMPORTABLE_ON.items():
        if TESTS / name in (path, *path.parents):
            return legs
    return _WITH_TENSORFLOW


def can_import(leg, path):
    return leg is None or path.is_dir() or leg in _importers(path)


def on_leg(value, *legs):
    """A parameter that CI runs on these legs only."""
    return pytest.param(value, marks=pytest.mark.legs(*legs))


def _of_layout(layout):
    """Each layout costs a job's start, so the older legs leave out the larger ones."""
    if layout in (None, 1, 2):
        return {*LEGS}
    return {*LEGS} - ({"tf1.15", "tf2.15"} if layout in (3, 4) else {"tf2.15"})


def of_test(item):
    """The legs that all of a test's markers allow, and its layout too unless that leaves none."""
    legs = set(_importers(item.path)).intersection(*(m.args for m in item.iter_markers("legs")))
    layout = item.callspec.params.get("on_layout") if hasattr(item, "callspec") else None
    return legs & _of_layout(layout) or legs
