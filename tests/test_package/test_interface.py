"""What editors and type checkers see of the public modules is what a program gets."""

import ast
import importlib
import inspect
import re
import types
from pathlib import Path

import pytest
from harness.launch import ROOT
from harness.legs import on_leg

NEEDS_TORCH = ("hvd_tf.torch", "hvd_tf.lightning", "hvd_tf.ray")


def public_modules():
    for path in sorted((ROOT / "hvd_tf").rglob("*.py")):
        name = re.sub(r"\.__init__$", "", ".".join(path.relative_to(ROOT).with_suffix("").parts))
        if "._" not in name:
            yield on_leg(name, "torch" if name.startswith(NEEDS_TORCH) else "latest")


@pytest.fixture(params=public_modules())
def module(request):
    if request.config.getoption("leg") not in (None, *request.node.get_closest_marker("legs").args):
        pytest.skip("another leg has what this module imports")
    return importlib.import_module(request.param)


def at_run_time(module):
    """What `from module import *` gives, less the submodules that happen to be loaded."""
    names = {}
    exec(f"from {module.__name__} import *", names)
    return {
        name: value
        for name, value in names.items()
        if name[0] != "_" and getattr(value, "__name__", "") != f"{module.__name__}.{name}"
    }


def for_type_checkers(module):
    """The names that a package with py.typed exports, by the rules of the typing specification."""
    body = ast.parse(Path(module.__file__).read_text()).body
    body = [node for each in body for node in (each.body if isinstance(each, ast.If) else [each])]
    assigned = {node.targets[0].id: node.value for node in body if isinstance(node, ast.Assign)}
    listed = ast.literal_eval(assigned["__all__"]) if "__all__" in assigned else []
    names = {name: getattr(module, name) for name in assigned if name[0] != "_"}
    for node in body:
        for alias in node.names if isinstance(node, ast.ImportFrom) else []:
            source, name = importlib.import_module(node.module), alias.asname or alias.name
            if name == "*":
                names.update(for_type_checkers(source))
            elif source is not module and (alias.asname == alias.name or name in listed):
                names[name] = getattr(source, alias.name)
    return names


def test_both_views_have_the_same_names(module):
    assert for_type_checkers(module) == at_run_time(module) != {}


def own_parameters(value):
    """Those that we spell out. The rest go to a framework's class, and its manual has them."""
    function = vars(value).get("__init__") if isinstance(value, type) else value
    parameters = inspect.signature(function).parameters.values() if function else []
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [p.name for p in parameters if p.kind not in variable and p.name != "self"]


def gaps_in_docstring(value, module):
    text = inspect.cleandoc(value.__doc__ or "")
    if not re.search(r"^Examples?::?\n\s+\S", text, re.M):
        yield "an example"
    # A variant may refer to the function whose arguments it shares.
    for other in re.findall(r"(?:arguments[^.]*? of|As)\s+``(\w+)``", text):
        text += getattr(module, other).__doc__ if hasattr(module, other) else ""
    yield from (name for name in own_parameters(value) if not re.search(rf"\b{name}\b", text))
    raised = re.findall(r"^\s+raise (\w+Error)\(", inspect.getsource(value), re.M)
    if isinstance(value, types.FunctionType):
        yield from sorted({error for error in raised if error not in text})


def test_docstrings_give_arguments_errors_and_an_example(module):
    gaps = {
        name: list(gaps_in_docstring(value, module))
        for name, value in at_run_time(module).items()
        if isinstance(value, (type, types.FunctionType))
    }
    gaps = {name: missing for name, missing in gaps.items() if missing}
    assert not gaps, str(gaps)
