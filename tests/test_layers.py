"""Imports point down only."""

import ast
import re

from harness.launch import ROOT

PACKAGE = ROOT / "hvd_tf"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_core_knows_no_framework():
    names = {name for path in (PACKAGE / "_core").glob("*.py") for name in imports(path)}
    ours = {name.split(".")[1] for name in names if name.startswith("hvd_tf")}
    assert ours == {"_core"} and not any(name.startswith("tensorflow") for name in names)


def test_one_module_imports_tensorflow():
    paths = PACKAGE.rglob("*.py")
    assert [p.name for p in paths if any(n.startswith("tensorflow") for n in imports(p))] == [
        "compat.py"
    ]


def test_the_engines_folders_include_only_those_below():
    layers = ["base", "order", "move", "gpu", "watch"]
    for level, layer in enumerate(layers):
        for path in (PACKAGE / "_engine" / layer).glob("*.[ch]*"):
            included = set(re.findall(r'#include "(\w+)/', path.read_text()))
            assert included <= set(layers[: level + 1]), path
