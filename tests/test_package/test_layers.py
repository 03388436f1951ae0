"""Imports point down only."""

import ast
import collections
import re

import pytest
from harness.launch import ROOT

PACKAGE = ROOT / "hvd_tf"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


# What each layer may import: ours, then frameworks.
LAYERS = {
    "_core": "",
    "_report": "",
    "_elastic": "_core",
    "_launcher": "_core _elastic",
    "_tensorflow": "_core tensorflow",
    "_keras": "_core _tensorflow keras",
    "_torch": "_core torch",
    "_ray": "_core _elastic ray",
    "_spark": "_core pyspark",
    "_lightning": "_ray ray torch lightning",
}
# Imported only under torchrun, whose store has no client but PyTorch's.
EXCEPTION = ("torchrun.py", "torch.distributed.rendezvous")


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below(layer):
    paths = (PACKAGE / layer).rglob("*.py")
    names = {name for path in paths for name in imports(path) if (path.name, name) != EXCEPTION}
    used = {name.split(".")[name.startswith("hvd_tf.")] for name in names}
    watched = {*LAYERS, "tensorflow", "keras", "torch", "ray", "lightning", "pyspark"}
    assert used & watched <= {layer, *LAYERS[layer].split()}


# These lie below the rest of their folder, and below the modules that it starts up.
LOWEST = ("bootstrap.communicator", "bootstrap.driver_link")


def part_of(name):
    return next((each for each in LOWEST if name.startswith(each)), name.split(".")[0])


def imports_between_parts(folder):
    """For each module and subfolder of this folder, the others that it imports."""
    prefix = ".".join(folder.relative_to(ROOT).parts) + "."
    used = collections.defaultdict(set)
    for path in folder.rglob("*.py"):
        part = part_of(".".join(path.relative_to(folder).with_suffix("").parts))
        ours = [name[len(prefix) :] for name in imports(path) if name.startswith(prefix)]
        used[part] |= set(map(part_of, ours)) - {part}
    return used


def in_circles(used):
    """The parts that remain when those at the top and at the bottom are taken away in turn."""
    left = set(used)
    while True:
        imported = {name for part in left for name in used[part]}
        inner = {part for part in left & imported if used[part] & left}
        if inner == left:
            return {part: used[part] & left for part in left}
        left = inner


@pytest.mark.parametrize("layer", LAYERS)
def test_no_modules_or_subfolders_import_each_other(layer):
    for path in (PACKAGE / layer).rglob("__init__.py"):
        assert not in_circles(imports_between_parts(path.parent)), path.parent


def test_tensorflows_folders_import_only_those_below():
    order = [
        "compat",
        "compression",
        "reduced_gradients",
        "ops",
        "xla",
        "export",
        "tables",
        "training",
        "session",
    ]
    used = imports_between_parts(PACKAGE / "_tensorflow")
    for level, part in enumerate(order):
        assert used[part] <= set(order[:level]), part


def test_one_package_imports_tensorflow():
    paths = PACKAGE.rglob("*.py")
    importers = [p for p in paths if any(n.startswith("tensorflow") for n in imports(p))]
    assert {path.parent for path in importers} == {PACKAGE / "_tensorflow" / "compat"}


def test_the_engines_folders_include_only_those_below():
    layers = ["util", "kernels", "carrier", "request", "gpu", "negotiation", "transport"]
    layers += ["collectives", "point_to_point", "monitor"]
    assert {*layers} == {path.name for path in (PACKAGE / "_engine").iterdir() if path.is_dir()}
    for level, layer in enumerate(layers):
        for path in (PACKAGE / "_engine" / layer).rglob("*.[ch]*"):
            included = set(re.findall(r'#include "(\w+)/', path.read_text()))
            assert included <= set(layers[: level + 1]), path
