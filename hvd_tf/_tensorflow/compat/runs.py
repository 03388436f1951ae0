"""Where TensorFlow returns to Python: after a session's run, and after a function's call."""

import contextlib
import functools
from typing import Any, Callable, Dict, Iterator, List, Optional

from tensorflow.python.client import session as sessions
from tensorflow.python.eager.function import ConcreteFunction
from tensorflow.python.ops import control_flow_ops

from hvd_tf._tensorflow.compat import CAN_REDEFINE_FUNCTIONS, MUST_COMPILE, tf, v1

# Takes the session, and a function that lists the ops that the run asked for.
AfterRun = Callable[[Any, Callable[[], List[Any]]], None]


def fetched_ops(graph: Any, fetches: Any) -> List[Any]:
    """The ops behind anything that ``Session.run`` takes."""
    handler = sessions._FetchHandler(graph, fetches, {})
    return _ops([*handler.fetches(), *handler.targets()])


def _ops(elements: List[Any]) -> List[Any]:
    return [each if isinstance(each, tf.Operation) else each.op for each in elements]


def watch_sessions(after_run: AfterRun) -> None:
    """Reports each run that succeeds, also those of callables, through which Keras 1.15 runs."""
    base = sessions.BaseSession
    run, make, make_from_options = (
        base._do_run,
        base.make_callable,
        base._make_callable_from_options,
    )

    def watched(session: Any, function: Any, fetches: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            after_run(session, lambda: fetched_ops(session.graph, fetches))
            return result

        return call

    @functools.wraps(run)
    def _do_run(self: Any, handle: Any, targets: Any, fetches: Any, *args: Any) -> Any:
        result = run(self, handle, targets, fetches, *args)
        after_run(self, lambda: _ops([*targets, *fetches]))
        return result

    @functools.wraps(make)
    def make_callable(self: Any, fetches: Any, *args: Any, **kwargs: Any) -> Any:
        return watched(self, make(self, fetches, *args, **kwargs), fetches)

    @functools.wraps(make_from_options)
    def _make_callable_from_options(self: Any, callable_options: Any) -> Any:
        names = [*callable_options.fetch, *callable_options.target]
        return watched(self, make_from_options(self, callable_options), names)

    base._do_run, base.make_callable = _do_run, make_callable
    base._make_callable_from_options = _make_callable_from_options


def intercept_sessions(
    run: Callable[..., Any], on_close: Callable[[Any], None], on_callable: Callable[[Any], None]
) -> None:
    """Has ``run(session, inner, targets, fetches, feeds)`` do each run, by calling ``inner()``.

    ``inner(ops)`` runs other ops with the same feeds. The callbacks come before a session closes,
    and before it makes any other way to run it.
    """
    base = sessions.BaseSession
    usual = base._do_run

    @functools.wraps(usual)
    def _do_run(self: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *args: Any) -> Any:
        def inner(ops: Optional[List[Any]] = None) -> Any:
            if ops is not None:
                return usual(self, None, ops, [], feeds, None, None)
            return usual(self, handle, targets, fetches, feeds, *args)

        return run(self, inner, targets, fetches, feeds)

    def announce(name: str, callback: Callable[[Any], None]) -> None:
        method = getattr(base, name)

        @functools.wraps(method)
        def announced(self: Any, *args: Any, **kwargs: Any) -> Any:
            callback(self)
            return method(self, *args, **kwargs)

        setattr(base, name, announced)

    base._do_run = _do_run
    announce("close", on_close)
    for name in "make_callable", "_make_callable_from_options", "partial_run_setup":
        announce(name, on_callable)


def fed_values(feeds: Any) -> Dict[str, Any]:
    """The arrays of an intercepted run, by their tensors' names. TensorFlow 2 has references."""
    return {(x if tf.is_tensor(x) else x.deref()).name: value for x, value in feeds.items()}


def guard_runs(session: Any, guard: Callable[[Any, Any], Any]) -> None:
    """Has ``guard(function, fetches)`` stand in for each function that runs this session."""
    run, make = session.run, session.make_callable
    make_from_options = session._make_callable_from_options
    session.run = lambda fetches, *args, **kwargs: guard(run, fetches)(fetches, *args, **kwargs)
    session.make_callable = lambda fetches, *args, **kwargs: guard(
        make(fetches, *args, **kwargs), fetches
    )
    session._make_callable_from_options = lambda callable_options: guard(
        make_from_options(callable_options), [*callable_options.fetch, *callable_options.target]
    )


def wrap_calls(decorator: Callable[[Any], Any]) -> None:
    """Decorates the method by which every traced function is called, eagerly or in a graph."""
    ConcreteFunction._call_flat = decorator(ConcreteFunction._call_flat)


def is_compiled(function: Any) -> bool:
    """Whether a traced function has ``jit_compile=True``, where that allows collectives."""
    if not CAN_REDEFINE_FUNCTIONS:
        return False
    return MUST_COMPILE in function._attrs and function._attrs[MUST_COMPILE].b


@contextlib.contextmanager
def outside_compiled_call() -> Iterator[None]:
    """``tf.function`` marks the calling graph as XLA's while it builds a compiled call."""
    context = v1.get_default_graph()._get_control_flow_context()
    with contextlib.ExitStack() as stack:
        if isinstance(context, control_flow_ops.XLAControlFlowContext):
            context.Exit()
            stack.callback(context.Enter)
        yield


def function_definitions(graph: Any) -> Dict[str, Any]:
    """Those that a graph holds, by their names."""
    definitions = [each.definition for each in list(graph._functions.values())]
    return {each.signature.name: each for each in definitions}


def function_bodies(graph: Any) -> Dict[str, Any]:
    """The nodes of each function that a v1 graph holds, by its name."""
    return {name: each.node_def for name, each in function_definitions(graph).items()}


def are_in_one_branch(first: Any, second: Any) -> bool:
    """Whether two ops are inside the same conds and loops of the old kind, or both in none."""
    return first._get_control_flow_context() is second._get_control_flow_context()


def attachments(owner: Any) -> Dict[Any, Any]:
    """Ours, for as long as the owner lives. A graph's collections would be exported with it."""
    if not hasattr(owner, "_hvd_tf_attachments"):  # newer graphs refuse vars()
        owner._hvd_tf_attachments = {}
    return owner._hvd_tf_attachments
