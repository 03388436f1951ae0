"""Chooses the tests of a leg, and sends those marked with `harness.ranks.on` to a running job."""

import inspect
import os

import pytest

pytest.register_assert_rewrite("harness")
from harness import budget, legs, shared_memory  # noqa: E402
from harness.durations import DurationsFile  # noqa: E402
from harness.ranks import Ranks  # noqa: E402

_running = {}  # at most one job, by its layout and environment


def pytest_addoption(parser):
    parser.addoption("--leg", choices=legs.LEGS, help="leave out what this leg cannot import")
    parser.addoption(
        "--share", action="store_true", help="run only the leg's share, by the `legs` marker"
    )
    parser.addoption("--durations-file", help="write each test's duration there, as it ends")


def pytest_ignore_collect(collection_path, config):
    return not legs.can_import(config.getoption("leg"), collection_path) or None


def pytest_configure(config):
    shared_memory.isolate()  # before a fixture starts Slurm or Ray, whose jobs must share it
    config.addinivalue_line("markers", "legs(*names): CI runs it on these legs only")
    config.addinivalue_line("markers", "alone: CI runs it last, on tf1.15, with the cores idle")
    config.addinivalue_line("markers", "extra: only `.ci/run --all` runs it on this leg")
    config.addinivalue_line("markers", "quick: plain scripts/test runs it")
    config.addinivalue_line("markers", "on(*layouts): run on every rank of each layout")
    if config.getoption("durations_file"):
        config.pluginmanager.register(DurationsFile(config.getoption("durations_file")))


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("on")
    if marker:
        metafunc.fixturenames.append("on_layout")
        metafunc.parametrize("on_layout", marker.args, ids=lambda layout: f"on:{layout}")


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _job_of(item):
    """A test module can define `environment()`, for the variables that its ranks need."""
    layout = _parameters(item).get("on_layout")
    if layout is None:
        return ()
    environment = getattr(item.module, "environment", None)
    return environment.__module__ if environment else "", str(layout)


def pytest_collection_modifyitems(config, items):
    leg = config.getoption("leg")
    if config.getoption("share"):  # a test of no leg stays, and fails in its set-up
        items[:] = [item for item in items if leg in (legs.of_test(item) or [leg])]
    items.sort(key=_job_of)
    for item in items:
        if budget.is_extra(item, leg):
            item.add_marker("extra")
        if budget.is_quick(item):
            item.add_marker("quick")
        layouts = [_parameters(item).get(name, "") for name in ("layout", "on_layout")]
        if "+" in str(layouts) and os.geteuid() != 0 and not os.environ.get("CI"):
            item.add_marker(pytest.mark.skip("network namespaces need root"))


def pytest_runtest_setup(item):
    assert legs.of_test(item), "the test's markers leave no leg to run it"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    job = _job_of(pyfuncitem)
    if not job:
        return None
    if job not in _running:
        _running[job] = Ranks(job[1], getattr(pyfuncitem.module, "environment", dict)())
    names = inspect.signature(pyfuncitem.function).parameters
    try:
        _running[job].call(pyfuncitem.function, {name: pyfuncitem.funcargs[name] for name in names})
    except BaseException:
        _running.pop(job).close(cleanly=False)  # the other ranks may be waiting for ever
        raise
    return True


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    job = _job_of(item)
    if job in _running and (nextitem is None or _job_of(nextitem) != job):
        _running.pop(job).close(cleanly=True)
