"""What a script's code says about its loops."""

import ast
import dis
import functools
import linecache
import types
from typing import Any, FrozenSet, Iterator, List, Optional, Tuple

_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> FrozenSet[str]:
    """Of the globals and attributes that it and its inner functions use."""
    inner = [names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=1024)
def loop_variables(code: types.CodeType, offset: int) -> List[str]:
    """Of the `for` loops around an instruction. One that unpacks its items has an empty name."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    names = [
        store.argval if store.opname.startswith("STORE_") else ""
        for loop, store in zip(instructions, instructions[1:])
        if loop.opname == "FOR_ITER" and loop.offset < offset < loop.argval
    ]
    # From Python 3.13 on, one instruction may store a variable and load another.
    return [name[0] if isinstance(name, tuple) else name for name in names]


def loop_ends(code: types.CodeType, line: int) -> List[Tuple[str, ...]]:
    """The dotted names that decide when the loops around a line end."""
    tests: List[ast.AST] = []
    for loop in _within(_definition(code)):
        if isinstance(loop, (ast.For, ast.While)) and loop.lineno <= line <= _last_line(loop):
            if isinstance(loop, ast.While):
                tests.append(loop.test)
            else:
                tests += [x.args[:2][-1] for x in ast.walk(loop.iter) if _is_range(x)]  # type: ignore[attr-defined]
            tests += [x.test for x in _within(loop) if isinstance(x, ast.If) and _leaves(x)]
    return [name for test in tests for name in map(_dotted, ast.walk(test)) if name]


def is_endless(code: types.CodeType) -> bool:
    """Whether a function ends in a `while True` that nothing leaves."""
    definition = _definition(code)
    last = definition.body[-1] if isinstance(definition, ast.FunctionDef) else None
    if not isinstance(last, ast.While) or _leaves(definition):
        return False
    try:
        return bool(ast.literal_eval(last.test))
    except ValueError:
        return False


@functools.lru_cache(maxsize=256)
def _definition(code: types.CodeType) -> Optional[ast.AST]:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):  # the file has changed since
        return None
    if code.co_name == "<module>":
        return tree
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            starts = [node.lineno, *(each.lineno for each in node.decorator_list)]
            if code.co_firstlineno in starts:
                return node
    return None


def _within(node: Optional[ast.AST]) -> Iterator[ast.AST]:
    """Its nodes, without those of inner functions."""
    for child in ast.iter_child_nodes(node) if node else ():
        if not isinstance(child, _FUNCTIONS):
            yield child
            yield from _within(child)


def _last_line(node: ast.AST) -> int:
    return max(getattr(each, "lineno", 0) for each in ast.walk(node))


def _leaves(node: Optional[ast.AST]) -> bool:
    return any(isinstance(each, (ast.Break, ast.Return)) for each in _within(node))


def _is_range(node: Any) -> bool:
    name = _dotted(node.func) if isinstance(node, ast.Call) and node.args else ()
    return bool(name) and name[-1].endswith("range")  # also `xrange`, `arange` and `trange`


def _dotted(node: ast.AST) -> Tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return (*owner, node.attr) if owner else ()
    return (node.id,) if isinstance(node, ast.Name) else ()
