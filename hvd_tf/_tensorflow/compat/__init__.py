"""TensorFlow itself, all that differs between its versions, and every use of its private parts."""

import contextlib
import functools
import importlib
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
from tensorflow.python.compiler.xla.xla import XLACompileContext
from tensorflow.python.eager import context as eager_context
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import (
    control_flow_ops,
    control_flow_util,
    resource_variable_ops,
    variables,
    while_v2,
)
from tensorflow.python.ops import control_flow_v2_func_graphs as flow_graphs
from tensorflow.python.training import monitored_session
from tensorflow.python.util import tf_stack

from hvd_tf._core import tested_versions

v1 = tf.compat.v1
SavedModel = saved_model_pb2.SavedModel
PartitionedVariable = variables.PartitionedVariable
ResourceVariable = resource_variable_ops.ResourceVariable  # bypasses variable creators
colocate_with = ops.colocate_with  # the public name logs a deprecation
# TensorFlow 1.15 keeps its code in tensorflow_core.
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(ops.__file__)))

MUST_COMPILE = "_XlaMustCompile"  # the attribute of a function with jit_compile=True

_VERSION = tested_versions.minor_release(tf.version.VERSION)
tested_versions.note("TensorFlow", tf.version.VERSION)
CAN_REDEFINE_FUNCTIONS = _VERSION >= (2, 15)
if CAN_REDEFINE_FUNCTIONS:
    from tensorflow.python.eager.polymorphic_function import atomic_function
_CAN_EXEMPT_FROM_PROGRAM_ORDER = _VERSION >= (2, 8)
_LOOP_GRAPHS = (flow_graphs.WhileBodyFuncGraph, flow_graphs.WhileCondFuncGraph)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def compile_flags() -> List[str]:
    major, minor = _VERSION
    flags = [*tf.sysconfig.get_compile_flags(), f"-DHVDTF_TENSORFLOW={100 * major + minor}"]
    if _VERSION == (2, 0):  # here alone, a Tensor's constructor from a buffer is private
        flags.append("-fno-access-control")
    if _VERSION >= (2, 11):  # the flags name the standard
        return flags
    # It must be the one that TensorFlow was built with, since it decides what absl::string_view is.
    return [*flags, "-std=c++17" if _VERSION == (2, 10) else "-std=c++14"]


def entry_point(function: _Function) -> _Function:
    """Keeps AutoGraph, which ``tf.function`` applies to all that it calls, out of our code."""
    return tf.autograph.experimental.do_not_convert(function)


def gpu_count() -> int:
    """Asks a context of its own: making the global one would forbid 1.15's eager mode later."""
    return len(eager_context.Context().list_physical_devices("GPU"))


def mapped_stack() -> List[Tuple[str, int]]:
    """Files and lines, outermost first, with AutoGraph's generated code traced to its source."""
    if _VERSION == (2, 0):  # its frames are plain tuples
        return [frame[:2] for frame in tf_stack.extract_stack()]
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


def captured_by(placeholder: Any) -> Any:
    """The outer tensor that this tensor of a function stands for, or None."""
    if not isinstance(placeholder.graph, func_graph.FuncGraph):
        return None
    return next((x for x, inner in placeholder.graph.captures if inner is placeholder), None)


def is_symbolic(value: Any) -> bool:
    """Whether it is a tensor of a graph."""
    return tf.is_tensor(value) and not isinstance(value, (ops.EagerTensor, tf.Variable))


def dynamic_loss_scale(loss: Any) -> Any:
    """The factor that a v1 ``MixedPrecisionLossScaleOptimizer`` put on this loss, or None."""
    scale, source = _factor_of(loss)
    return scale if source and _name_of_loss_scales() in source.name else None


def _factor_of(loss: Any) -> Tuple[Any, Any]:
    """The second factor of a product, and the op that it is read from."""
    if not tf.is_tensor(loss) or loss.op.type != "Mul":
        return None, None
    scale = source = loss.op.inputs[1]
    while source.op.type in ("Cast", "Identity", "ReadVariableOp"):
        source = source.op.inputs[0]
    return scale, source.op


@functools.lru_cache(maxsize=None)
def _name_of_loss_scales() -> str:
    """Has TensorFlow scale a loss, and sees whether ``_factor_of`` finds the scale's variable."""
    with tf.Graph().as_default():
        plain = v1.train.GradientDescentOptimizer(1.0)
        scaler = v1.train.experimental.MixedPrecisionLossScaleOptimizer(plain, "dynamic")
        _, source = _factor_of(scaler._scale_loss(tf.constant(1.0)))
    if source is None or source.type != "VarHandleOp":
        raise RuntimeError(
            f"hvd_tf does not know how TensorFlow {tf.__version__} scales a loss, so a v1 "
            "optimizer cannot take backward_passes_per_step there."
        )
    return source.name


def takes_sparse_gradients_as(optimizer: Any, known_class: Any) -> bool:
    """Whether a v1 optimizer has that class's methods, up to where repeated rows are summed."""
    summing = ["_apply_sparse_duplicate_indices", "_resource_apply_sparse_duplicate_indices"]
    return all(
        name not in vars(optimizer) and getattr(type(optimizer), name) is getattr(known_class, name)
        for name in ["apply_gradients", *summing]
    )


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
    counters = [] if _is_closed(graph) else _v2_loop_counters(graph.outer_graph)
    if isinstance(graph, _LOOP_GRAPHS):  # its first argument is the counter
        counters.append(graph.get_operations()[0].outputs[0])
    return counters


def _is_closed(graph: Any) -> bool:
    """Before 2.5, a gradient loop captures only from its forward loop, or through it."""
    return _VERSION < (2, 5) and isinstance(graph, while_v2._WhileBodyGradFuncGraph)


def hides_outer_loops() -> bool:
    """Whether ``loop_counters`` may lack some here. A gradient then takes its forward op's."""
    graph = None if tf.executing_eagerly() else v1.get_default_graph()
    while isinstance(graph, flow_graphs.CondBranchFuncGraph):
        graph = graph.outer_graph
    return isinstance(graph, _LOOP_GRAPHS) and _is_closed(graph)


@contextlib.contextmanager
def _inside(graph: Any, control_flow_context: Any) -> Iterator[None]:
    with graph.control_dependencies(None):  # restores the control flow context on exit
        graph._set_control_flow_context(control_flow_context)
        yield


def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """``tf.cond``. Outside functions it is of the old kind, which can update reference variables.

    TensorFlow chooses the kind by a switch that all threads share, so that kind is built here.
    """
    if tf.executing_eagerly() or v1.get_default_graph().building_function:
        return v1.cond(predicate, if_true, if_false, strict=True)
    with v1.name_scope("cond"):
        _, on_false = _branch(predicate, False, if_false)
        structure, on_true = _branch(predicate, True, if_true)
        merged = [control_flow_ops.merge(pair)[0] for pair in zip(on_false, on_true)]
    return tf.nest.pack_sequence_as(structure, merged, expand_composites=True)


def _branch(predicate: Any, side: bool, build: Callable[[], Any]) -> Tuple[Any, List[Any]]:
    """What ``build`` returns, and its tensors, which have values only when the branch is taken."""
    predicate = tf.identity(predicate)
    pivot = tf.identity(control_flow_ops.switch(predicate, predicate)[side])
    context = control_flow_ops.CondContext(predicate, pivot, branch=int(side))
    context.Enter()
    try:
        structure, results = context.BuildCondBranch(build)
        context.ExitResult(results)
    finally:
        context.Exit()
    if context.outer_context is None:  # a saved graph lists the outermost contexts
        v1.add_to_collection(v1.GraphKeys.COND_CONTEXT, context)
    return structure, tf.nest.flatten(results, expand_composites=True)


def _xla_context(graph: Any) -> Any:
    """The innermost, less those of ``xla.experimental.compile``, whose clusters our ops leave."""
    context = graph._get_control_flow_context()
    while context:
        if context.IsXLAContext() and type(context) is not XLACompileContext:
            return context
        context = context.outer_context
    return _xla_context(graph.outer_graph) if isinstance(graph, func_graph.FuncGraph) else None


def is_compiled_by_xla(graph: Any) -> bool:
    return _xla_context(graph) is not None


def can_compile_collectives(graph: Any) -> bool:
    """Whether XLA is asked for by ``jit_compile=True``, in a TensorFlow that we can do that in."""
    context = _xla_context(graph)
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
        is_wrapped = isinstance(must_compile, v1.AttrValue)
        on_definition(function, bool(must_compile.b if is_wrapped else must_compile))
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
    if _CAN_EXEMPT_FROM_PROGRAM_ORDER and op.graph.experimental_acd_manager is not None:
        op.graph.experimental_acd_manager.run_independently(op)


def collectives_run_in_turn() -> bool:
    """Whether each collective built here would wait for the one before it."""
    if tf.executing_eagerly():
        return True
    graph = v1.get_default_graph()
    can_exempt = _CAN_EXEMPT_FROM_PROGRAM_ORDER and graph.experimental_acd_manager is not None
    return graph._add_control_dependencies and not can_exempt


def variable_path(variable: Any) -> str:
    """Keras 3 keeps the layer's name in ``path``, and only ``kernel`` in ``name``."""
    agreed = getattr(backing(variable), "_hvd_tf_path", None)  # set by training/variable_names.py
    if agreed or _is_keras_3_variable(variable):
        name = agreed or variable.path
    else:  # a tape's source may also be a tensor, and an eager one has no name
        name = variable.name if is_variable(variable) or is_symbolic(variable) else "tensor"
    return name[:-2] if name.endswith(":0") else name


def backing(variable: Any) -> Any:
    """TensorFlow's variable behind one of Keras 3's."""
    return variable._value if _is_keras_3_variable(variable) else variable


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or _is_keras_3_variable(value)


def _is_keras_3_variable(value: Any) -> bool:
    """By its public members, since this package does not import Keras."""
    is_own = isinstance(value, tf.Variable)
    return not is_own and hasattr(value, "path") and hasattr(value, "assign")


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
    variable = backing(variable)
    return variable.graph if variable._in_graph_mode else None


def raw_session(session: Any) -> Any:
    """The session inside a monitored one, whose own ``run`` would run the hooks too."""
    is_monitored = isinstance(session, monitored_session._MonitoredSession)
    return session._tf_sess() if is_monitored else session
