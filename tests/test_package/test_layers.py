"""Imports point down only."""

import ast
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
    "_lightning": "_ray ray torch lightning",
}
# Imported only under torchrun, whose store has no client but PyTorch's.
EXCEPTION = ("torchrun.py", "torch.distributed.rendezvous")


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below(layer):
    paths = (PACKAGE / layer).rglob("*.py")
    names = {name for path in paths for name in imports(path) if (path.name, name) != EXCEPTION}
    used = {name.split(".")[name.startswith("hvd_tf.")] for name in names}
    watched = {*LAYERS, "tensorflow", "keras", "torch", "ray", "lightning"}
    assert used & watched <= {layer, *LAYERS[layer].split()}


def test_one_package_imports_tensorflow():
    paths = PACKAGE.rglob("*.py")
    importers = [p for p in paths if any(n.startswith("tensorflow") for n in imports(p))]
    assert {path.parent for path in importers} == {PACKAGE / "_tensorflow" / "compat"}


def test_the_engines_folders_include_only_those_below():
    layers = ["util", "kernels", "mpi", "request", "gpu", "negotiation", "transport"]
    layers += ["collectives", "point_to_point", "monitor"]
    assert {*layers} == {path.name for path in (PACKAGE / "_engine").iterdir() if path.is_dir()}
    for level, layer in enumerate(layers):
        for path in (PACKAGE / "_engine" / layer).rglob("*.[ch]*"):
            included = set(re.findall(r'#include "(\w+)/', path.read_text()))
            assert included <= set(layers[: level + 1]), path
