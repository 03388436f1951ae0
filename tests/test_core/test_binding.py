"""The ctypes binding: it matches the header, and survives what Python code can do to it."""

import ctypes
import gc
import re
import signal
import subprocess
import time
import weakref

import numpy as np
import psutil
import pytest
from harness.arrays import Call, allreduce, barrier, start_allreduce
from harness.build import ENGINE
from harness.ranks import on

import hvd_tf as hvd
from hvd_tf._core import reductions
from hvd_tf._core.binding import library

pytestmark = pytest.mark.legs("tf1.15", "latest")

HEADER = re.sub(r"/\*.*?\*/", "", (ENGINE / "hvdtf.h").read_text(), flags=re.S)
# Reduces a C type to what ctypes knows of it: no const, no signedness of sizes, opaque handles.
ERASE = """
#include <cstddef>
#include <type_traits>
#include "hvdtf.h"
template <class T> struct Erase { using Type = T; };
template <class T> using Erased = typename Erase<std::remove_const_t<T>>::Type;
template <class T> struct Erase<T*> { using Type = Erased<T>*; };
template <class R, class... A> struct Erase<R(A...)> { using Type = Erased<R>(Erased<A>...); };
template <> struct Erase<hvdtf_handle> { using Type = void; };
template <class T> using Pointer = T*;
template <class C, class Python> constexpr bool kSame = std::is_same_v<Erased<C>, Python> ||
    (std::is_same_v<Python, void*> && std::is_function_v<std::remove_pointer_t<C>>);
"""
SIMPLE = dict(c="char", i="int", l="long", L="unsigned long", d="double", z="char*", P="void*")


def in_c(kind):
    if kind is None:
        return "void"
    if issubclass(kind, ctypes.Structure):
        return "hvdtf" + re.sub("([A-Z])", r"_\1", kind.__name__).lower()
    if hasattr(kind, "_argtypes_"):
        return f"Pointer<{signature(kind._restype_, *kind._argtypes_)}>"
    return SIMPLE[kind._type_] if isinstance(kind._type_, str) else f"{in_c(kind._type_)}*"


def signature(result, *arguments):
    return f"{in_c(result)}({', '.join(map(in_c, arguments))})"


def test_the_declarations_match_the_header():
    structures = [x for x in vars(library).values() if isinstance(x, type(ctypes.Structure))]
    assert {*map(in_c, structures)} == {*re.findall(r"\} (hvdtf_\w+);", HEADER)}
    assert {*library._FUNCTIONS} == {*re.findall(r"\bhvdtf_(\w+)\(", HEADER)}
    claims = [
        f"kSame<decltype(hvdtf_{name}), {signature(*types)}>"
        for name, types in library._FUNCTIONS.items()
    ]
    for structure in structures:
        name = in_c(structure)
        claims.append(f"sizeof({name}) == {ctypes.sizeof(structure)}")
        for field, kind in structure._fields_:
            claims.append(f"offsetof({name}, {field}) == {getattr(structure, field).offset}")
            claims.append(f"kSame<decltype({name}::{field}), {in_c(kind)}>")
    numbers = {**vars(library), **{name.upper(): op for op, name in reductions.NAMES.items()}}
    for body in re.findall(r"enum hvdtf_\w+ \{(.*?)\}", HEADER, re.S):
        claims += [f"HVDTF_{name} == {numbers[name]}" for name in re.findall(r"HVDTF_(\w+)", body)]

    source = ERASE + "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{ENGINE}", "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


class Interrupt(Exception):
    pass


@on(2)
@pytest.mark.parametrize("kind", [library.ALLGATHER, library.REDUCESCATTER])
def test_signal_handlers_never_run_inside_the_engine(kind):
    armed = []

    def handler(*_):
        if armed:
            raise armed.pop()

    previous = signal.signal(signal.SIGALRM, handler)
    rows, interrupts = np.arange(4.0), 0
    expected = np.tile(rows, 2) if kind == library.ALLGATHER else np.split(2 * rows, 2)[hvd.rank()]
    for step in range(200):
        call = Call(kind, [rows], inline_progress=True)
        try:
            armed.append(Interrupt())
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + step * 1e-6)
            call.wait()
            time.sleep(5)
        except Interrupt:
            interrupts += 1
        assert (call.result()[0] == expected).all()
    signal.signal(signal.SIGALRM, previous)
    assert interrupts == 200


@on(2, "1+1")
@pytest.mark.parametrize("kind", [library.ALLGATHER, library.REDUCESCATTER])
def test_an_allocator_that_raises_fails_only_its_own_call(kind):
    class Failing(Call):
        @staticmethod
        def empty(shape, dtype):
            raise KeyboardInterrupt

    error = (Failing if hvd.rank() else Call)(kind, [np.ones(2**17)]).exception()
    assert isinstance(error.__cause__, KeyboardInterrupt) if hvd.rank() else error is None
    assert allreduce(1) == 2


@on(2)
def test_calls_that_nobody_waits_for_are_released():
    inputs = [weakref.ref(start_allreduce(np.ones(10), str(i)).inputs[0]) for i in range(50)]
    barrier()
    barrier()
    gc.collect()
    assert not any(each() is not None for each in inputs)


@on(2)
def test_a_timeout_leaves_the_call_pending():
    if hvd.rank() == 0:
        call = start_allreduce(1, "late")
        assert not call.wait(0.05) and not call.wait(0)
    barrier()
    assert (call.result()[0] if hvd.rank() == 0 else allreduce(1, "late")) == 2


@on(1)
def test_numbers_that_ctypes_would_wrap():
    with pytest.raises(ValueError, match="root_rank is 4294967296"):
        Call(library.BROADCAST, [np.ones(1)], root=2**32)


@on(2)
def test_init_leaves_no_thread_behind():
    def threads_after_restarts(count):
        for _ in range(count):
            hvd.shutdown()
            hvd.init(process_sets="dynamic")
        time.sleep(0.2)
        threads = psutil.Process().num_threads()
        barrier()  # a peer's shutdown would end the engine's thread
        return threads

    before = threads_after_restarts(1)
    assert threads_after_restarts(4) <= before
