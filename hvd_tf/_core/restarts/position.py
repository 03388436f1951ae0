"""Where the script's own code stands at a step: its lines, its Python values and what it feeds.

A restarted script may go on from a survivor's weights only if it comes to the same step. So every
value that has changed during training must be the same again. A script that computes its values
from the global step passes. One that counts in Python has gone back to its start.
"""

import os
import types
from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Sequence, Set, Tuple

import numpy as np

from hvd_tf._core.restarts import python_state, source
from hvd_tf._core.restarts.handover import Obstacle
from hvd_tf._core.restarts.python_state import Key, describe

Lines = List[Tuple[str, int]]
_FEEDS = "the step's feeds"
_UNSET = "<not set>"


class Position(NamedTuple):
    lines: Lines
    loops: Set[Key]  # the variable of each `for` around the step
    ends: Set[Key]  # the variables that decide when the loops around the step end
    state: python_state.State
    numbers: Dict[Key, Any]  # the feeds that are no batches


class Expectation(NamedTuple):
    lines: Optional[Lines]
    values: Dict[Key, Tuple[Any, ...]]  # each must be one of these
    starts: Dict[Key, Any]  # each must not be this
    ends: Set[Key]


def at(
    frame: Any,
    feeds: Optional[Dict[str, np.ndarray]] = None,
    hooks: Iterable[Any] = (),
    ignored: Iterable[Any] = (),
    first: Optional[Position] = None,
    is_deep: bool = True,
) -> Position:
    """Of a frame and its callers, which may have returned. ``hooks`` count as their variables."""
    lines: Lines = []
    loops: Set[Key] = set()
    ends: Set[Key] = set()
    roots: Dict[Key, Any] = {}
    while frame:
        if python_state.is_scripts(frame.f_globals.get("__name__")):
            code, scope = frame.f_code, _scope(frame.f_code)
            lines.append((code.co_filename, frame.f_lineno))
            loops |= {(scope, name) for name in source.loop_variables(code, frame.f_lasti)}
            ends |= {(scope, *name) for name in source.loop_ends(code, frame.f_lineno or 0)}
            variables = {**python_state.globals_of(code, frame.f_globals), **frame.f_locals}
            for name, value in variables.items():
                if not name.startswith("__") and (is_deep or isinstance(value, (int, np.integer))):
                    roots.setdefault((scope, name), value)
        frame = frame.f_back
    roots.update({(f"hook {i + 1}", type(hook).__name__): hook for i, hook in enumerate(hooks)})
    batches = [each for each in (feeds or {}).values() if each.ndim]
    state = python_state.collect(roots, ignored, batches, first.state.values if first else ())
    return Position(lines, loops, ends, state, numbers_in(feeds or {}))


def numbers_in(feeds: Dict[str, np.ndarray]) -> Dict[Key, Any]:
    return {(_FEEDS, name): each.item() for name, each in feeds.items() if each.ndim == 0}


def expected(first: Position, lost: Position) -> Expectation:
    """What must be the same when the script comes to the step that ``lost`` was taken at."""
    values = {key: (lost.state.values[key],) for key in _relevant(first, first, lost)}
    values.update({key: (value,) for key, value in lost.numbers.items()})
    return Expectation(lost.lines, values, {}, _fixed_ends(first, lost))


def expected_nearby(
    first: Position, second: Position, lost: Position, distances: Sequence[int]
) -> Expectation:
    """The same for a step that is one of ``distances`` after ``lost``, and the last in a `for`.

    No value may have gone back to its start. An integer must have moved on as it did from the
    ``first`` step to the ``second``. A float that changes with each step may be anything else.
    """
    values, starts = {}, {}
    lost = lost._replace(loops=first.loops | second.loops, ends=first.ends | second.ends)
    for key in _relevant(first, second, lost):
        start, then, now = (each.state.values.get(key, _UNSET) for each in (first, second, lost))
        if start != then or start != now:
            starts[key] = start
        if type(start) is type(then) is type(now) is int:
            steps = distances[-1:] if key in lost.loops else distances
            values[key] = tuple(now + each * (then - start) for each in steps)
        elif start == then or not isinstance(now, float):
            values[key] = (now,)
    values.update({key: (value,) for key, value in lost.numbers.items()})
    return Expectation(None, values, starts, _fixed_ends(first, lost))


def _relevant(first: Position, second: Position, lost: Position) -> List[Key]:
    if not lost.state.is_whole:
        raise Obstacle("the script holds too many objects to compare them")
    values = lost.state.values
    for key in sorted(lost.loops):
        if type(values.get(key)) is not int:
            raise Obstacle(f"a `for` loop in {key[0]} keeps its place in Python")
    # An endless generator of data cannot end the loop. If the step takes no number, it is input.
    takes_numbers = any(not isinstance(each, bool) for each in first.numbers.values())
    inputs = set() if takes_numbers else lost.state.sources

    def is_input(key: Key) -> bool:
        return any(key[: len(each)] == each for each in inputs)

    for key in sorted(lost.state.unreadable):
        if not is_input(key):
            raise Obstacle(f"{describe(key)} keeps a place that cannot be read")
    return [
        key
        for key, value in values.items()
        if key in lost.loops
        or key in lost.ends
        or any(each.state.values.get(key, _UNSET) != value for each in (first, second))
        if not is_input(key)
    ]


def _fixed_ends(first: Position, lost: Position) -> Set[Key]:
    return {x for x in lost.ends if first.state.values.get(x) == lost.state.values.get(x)}


def difference(wanted: Expectation, found: Position, step: Optional[int] = None) -> Optional[str]:
    """A variable that is not set yet cannot matter. A step may fetch ``step`` before it counts."""
    present = {**found.state.values, **found.numbers}
    for key in {**wanted.values, **wanted.starts}:
        if key not in present:
            continue
        now, choices = present[key], wanted.values.get(key)
        if choices and now not in choices and not (now == step and now - 1 in choices):
            change = f"{describe(key)} would be {now}, not {choices[-1]}"
            if key in wanted.ends:
                return f"the end of the script's loop has moved: {change}"
            return f"the script counts in Python: {change}"
        if key in wanted.starts and now == wanted.starts[key]:
            return f"the script counts in Python: {describe(key)} would be {now} again"
    if wanted.lines not in (None, found.lines):
        return "the script has come to another of its lines than the one that was lost"
    return None


def _scope(code: types.CodeType) -> str:
    file = os.path.basename(code.co_filename)
    return file if code.co_name == "<module>" else f"{code.co_name} of {file}"
