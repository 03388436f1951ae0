"""TensorFlow itself, all that differs between its versions, and every use of its private parts."""

import contextlib
import functools
import importlib
import inspect
import os
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple, TypeVar

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ImportError("This part of hvd_tf needs TensorFlow: `pip install tensorflow`.") from error

from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.client.session import BaseSession
from tensorflow.python.eager import context as eager_context
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import (
    control_flow_ops,
    control_flow_util,
    resource_variable_ops,
    variables,
)
from tensorflow.python.ops import control_flow_v2_func_graphs as flow_graphs
from tensorflow.python.util import tf_stack

try:
    from tensorflow.python.eager.polymorphic_function import atomic_function
except ImportError:
    atomic_function = None

v1 = tf.compat.v1
SavedModel = saved_model_pb2.SavedModel
PartitionedVariable = variables.PartitionedVariable
ResourceVariable = resource_variable_ops.ResourceVariable  # bypasses variable creators
colocate_with = ops.colocate_with  # the public name logs a deprecation
# TensorFlow 1.15 keeps its code in tensorflow_core.
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(ops.__file__)))

MUST_COMPILE = "_XlaMustCompile"  # the attribute of a function with jit_compile=True

_VERSION = tuple(map(int, tf.version.VERSION.split(".")[:2]))
CAN_REDEFINE_FUNCTIONS = _VERSION >= (2, 15) and all(
    hasattr(atomic_function, name) for name in ("from_func_graph", "make_call_op_in_graph")
)
_LOOP_GRAPHS = (flow_graphs.WhileBodyFuncGraph, flow_graphs.WhileCondFuncGraph)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def compile_flags() -> List[str]:
    major, minor = _VERSION
    flags = [*tf.sysconfig.get_compile_flags(), f"-DHVDTF_TENSORFLOW={100 * major + minor}"]
    # Under C++17, 1.15's headers would pick another string_view than its binaries have.
    return flags if any("std=" in flag for flag in flags) else [*flags, "-std=c++14"]


def entry_point(function: _Function) -> _Function:
    """Keeps AutoGraph, which ``tf.function`` applies to all that it calls, out of our code."""
    return tf.autograph.experimental.do_not_convert(function)


def gpu_count() -> int:
    """Asks a context of its own: making the global one would forbid 1.15's eager mode later."""
    return len(eager_context.Context().list_physical_devices("GPU"))


def mapped_stack() -> List[Tuple[str, int]]:
    """Files and lines, outermost first, with AutoGraph's generated code traced to its source."""
    return [(frame.filename, frame.lineno) for frame in tf_stack.extract_stack()]


def outermost_graph(graph: Any) -> Any:
    """The v1 graph that holds this one or, in an eager program, the outermost function."""
    is_eager = ops.executing_eagerly_outside_functions()
    while isinstance(graph, func_graph.FuncGraph):
        if is_eager and not isinstance(graph.outer_graph, func_graph.FuncGraph):
            break
        graph = graph.outer_graph
    return graph


def function_name(graph: Any) -> Optional[str]:
    return graph.name if isinstance(graph, func_graph.FuncGraph) else None


def data_inputs(op: Any) -> List[Any]:
    """The ops whose outputs this one reads, also where a function captures them from outside."""
    if op.type != "Placeholder" or not isinstance(op.graph, func_graph.FuncGraph):
        return [tensor.op for tensor in op.inputs]
    captured = [outer for outer, inner in op.graph.captures if inner.op is op]
    return [outer.op for outer in captured if not isinstance(outer, ops.EagerTensor)]


def dynamic_loss_scale(loss: Any) -> Any:
    """The factor that a v1 ``MixedPrecisionLossScaleOptimizer`` put on this loss, or None."""
    if not tf.is_tensor(loss) or loss.op.type != "Mul":
        return None
    scale = source = loss.op.inputs[1]
    while source.op.type in ("Cast", "Identity", "ReadVariableOp"):
        source = source.op.inputs[0]
    return scale if "current_loss_scale" in source.op.name else None


def loop_counters(graph: Any, iteration_op: Callable[[], Any]) -> List[Any]:
    """The counters of the enclosing while loops, except the one that a kernel can see itself."""
    counters = []
    context = graph._get_control_flow_context()
    loop = context and context.GetWhileContext()
    while loop and loop.outer_context:
        loop = loop.outer_context.GetWhileContext()
        if loop:
            with _inside(graph, loop):
                counters.append(iteration_op())
    return _v2_loop_counters(graph) + counters[::-1]


def _v2_loop_counters(graph: Any) -> List[Any]:
    if not isinstance(graph, (flow_graphs.CondBranchFuncGraph, *_LOOP_GRAPHS)):
        return []
    # 1.15's gradient loops, known by this argument, cannot capture from an outer loop.
    is_closed = "whitelisted" in inspect.signature(graph.capture).parameters
    counters = [] if is_closed else _v2_loop_counters(graph.outer_graph)
    if isinstance(graph, _LOOP_GRAPHS):  # its first argument is the counter
        counters.append(graph.get_operations()[0].outputs[0])
    return counters


@contextlib.contextmanager
def _inside(graph: Any, control_flow_context: Any) -> Iterator[None]:
    with graph.control_dependencies(None):  # restores the control flow context on exit
        graph._set_control_flow_context(control_flow_context)
        yield


def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The old ``tf.cond``, outside functions: the new one cannot update reference variables."""
    was_v2 = control_flow_util.ENABLE_CONTROL_FLOW_V2
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = False
    try:
        return v1.cond(predicate, if_true, if_false, strict=True)
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = was_v2


def is_compiled_by_xla(graph: Any) -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(graph)


def can_compile_collectives(graph: Any) -> bool:
    """Whether XLA is asked for by ``jit_compile=True``, in a TensorFlow that we can do that in."""
    while not control_flow_util.InXlaContext(graph):
        graph = graph.outer_graph
    context = control_flow_util.GetContainingXLAContext(graph._get_control_flow_context())
    return CAN_REDEFINE_FUNCTIONS and type(context) is control_flow_ops.XLAControlFlowContext


def prepare_xla() -> List[str]:
    """Registers XLA's own ops. Returns the linker's flags for XLA, which TensorFlow's leave out."""
    importlib.import_module("tensorflow.compiler.tf2xla.python.xla")
    return ["-l:libtensorflow_cc.so.2"]


def watch_functions(
    on_definition: Callable[[Any, bool], None], on_call: Callable[[Any], None]
) -> None:
    """Reports each new function, with whether XLA is to compile it, and each call in a graph."""
    if not CAN_REDEFINE_FUNCTIONS:
        return
    define, call = atomic_function.from_func_graph, atomic_function.make_call_op_in_graph

    @functools.wraps(define)
    def from_func_graph(name: Any, graph: Any, attrs: Any, *args: Any, **kwargs: Any) -> Any:
        function = define(name, graph, attrs, *args, **kwargs)
        must_compile = (attrs or {}).get(MUST_COMPILE, False)
        on_definition(function, bool(getattr(must_compile, "b", must_compile)))
        return function

    @functools.wraps(call)
    def make_call_op_in_graph(function: Any, *args: Any, **kwargs: Any) -> Any:
        on_call(function)
        return call(function, *args, **kwargs)

    atomic_function.from_func_graph = from_func_graph
    atomic_function.make_call_op_in_graph = make_call_op_in_graph


def iterations_may_overlap(graph: Any) -> bool:
    """Whether ops built here are in a loop that lacks the program order of a ``tf.function``."""
    if control_flow_util.GetContainingWhileContext(graph._get_control_flow_context()):
        return True
    if isinstance(graph, _LOOP_GRAPHS) and not graph._add_control_dependencies:
        return True
    is_nested = isinstance(graph, (flow_graphs.CondBranchFuncGraph, *_LOOP_GRAPHS))
    return is_nested and iterations_may_overlap(graph.outer_graph)


def callees(function: Any) -> Dict[str, Any]:
    """All that a function calls, at any depth, by name."""
    return {tf.compat.as_str(child.name): child for child in function.children}


def redefine(function: Any, definition: Any, new_callees: Sequence[Any] = ()) -> None:
    """Changes what the runtime runs. Gradients still come from the function's graph."""
    eager_context.context().remove_function(function.name)
    eager_context.context().add_function_def(definition)
    function.children.extend(new_callees)


def define_like(function: Any, definition: Any, new_callees: Sequence[Any]) -> Any:
    """A new function, which lasts for as long as the result does."""
    result = atomic_function.from_function_def(definition, function.function_type)
    result.children.extend([*function.children, *new_callees])
    return result


def wrap_runs(decorator: Callable[[Any], Any]) -> None:
    """Decorates the methods that run a function eagerly, and a graph in a session."""
    for owner, name in [(atomic_function.AtomicFunction, "call_flat"), (BaseSession, "_do_call")]:
        setattr(owner, name, decorator(getattr(owner, name)))


def run_independently(op: Any) -> None:
    """Exempts an op from the program order that ``tf.function`` gives to stateful ops."""
    manager = getattr(op.graph, "experimental_acd_manager", None)
    if manager is not None:
        manager.run_independently(op)


def collectives_run_in_turn() -> bool:
    """Whether each collective built here would wait for the one before it."""
    if tf.executing_eagerly():
        return True
    graph = v1.get_default_graph()
    is_ordered = getattr(graph, "_add_control_dependencies", False)
    return is_ordered and getattr(graph, "experimental_acd_manager", None) is None


def variable_path(variable: Any) -> str:
    """Keras 3 keeps the layer's name in ``path``, and only ``kernel`` in ``name``."""
    agreed = getattr(backing(variable), "_hvd_tf_path", None)  # set by training/variable_names.py
    name = agreed or getattr(variable, "path", None) or getattr(variable, "name", "tensor")
    return name[:-2] if name.endswith(":0") else name


def backing(variable: Any) -> Any:
    """TensorFlow's variable behind one of Keras 3's."""
    return variable if isinstance(variable, tf.Variable) else getattr(variable, "_value", variable)


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or hasattr(value, "path") and hasattr(value, "assign")


def estimator_module() -> Any:
    try:
        return tf.estimator
    except AttributeError:
        raise ImportError(
            f"TensorFlow {tf.__version__} has no Estimator; 2.15 was the last that did. "
            "Install tensorflow==2.15.*, or use hvd.MonitoredTrainingSession."
        ) from None


class Supervisor(v1.train.Supervisor):  # type: ignore[name-defined]
    """TensorFlow's, for ranks that each hold all variables."""

    def _verify_setup(self) -> None:
        """TensorFlow would insist that a non-chief's variables are on a parameter server."""

    def _wrap_session_manager(self, wrap: Callable[[Any], Any]) -> None:
        self._session_manager: Any = wrap(self._session_manager)


def graph_of(variable: Any) -> Any:
    """None for an eager variable."""
    return variable.graph if getattr(variable, "_in_graph_mode", True) else None


def raw_session(session: Any) -> Any:
    """The session inside a monitored one, whose own ``run`` would run the hooks too."""
    return session._tf_sess() if hasattr(session, "_tf_sess") else session
