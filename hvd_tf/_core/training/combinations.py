"""Which features of ``DistributedOptimizer`` go together.

Every pair works unless ``REFUSALS`` lists it. The tests hold docs/combinations.md to these tables,
and generate a program for each pair that works.
"""

from typing import Any, Callable, Collection, List, NamedTuple, Optional, Tuple

V1, KERAS, TORCH = ("v1",), ("Keras",), ("PyTorch",)
TENSORFLOW = V1 + KERAS
ALL = TENSORFLOW + TORCH


class Feature(NamedTuple):
    name: str
    usage: str  # how a script asks for it
    frameworks: Tuple[str, ...] = ALL
    choice: str = ""  # features of one choice are alternatives, and so make no pair


SUM = Feature("Sum", "`op=Sum`", choice="op")
ADASUM = Feature("Adasum", "`op=Adasum`", V1 + TORCH, "op")
OTHER_OP = Feature("other ops", "`op=Min`, `Max` or `Product`", V1 + TORCH, "op")
COMPRESSION = Feature("compression", "`compression`: 16 bits, or your own", choice="compression")
LOW_RANK = Feature("low rank", "`compression=Compression.low_rank(rank)`", choice="compression")
LOCAL_STEPS = Feature("local steps", "`sync_every`")
PREDIVIDE = Feature("predivide", "`gradient_predivide_factor`")
ACCUMULATION = Feature("accumulation", "`backward_passes_per_step`")
AVERAGED_PASSES = Feature("averaged passes", "`average_aggregated_gradients=True`", TENSORFLOW)
GROUPS = Feature("groups", "`groups`")
SPARSE = Feature("sparse gradients", "An embedding, without `sparse_as_dense`", choice="sparse")
SPARSE_AS_DENSE = Feature("sparse as dense", "`sparse_as_dense=True`", choice="sparse")
PROCESS_SET = Feature("process set", "`process_set`")
LOCAL_VARIABLES = Feature("local variables", "`register_local_var`", TENSORFLOW)
LOSS_SCALING = Feature("loss scaling", "The framework's dynamic loss scaler")
CLIPPING = Feature("clipping", "By the script, or by a Keras optimizer")
SHARDED = Feature("sharded", "`sharded=True`")
EAGER = Feature("eager v1", "A v1 optimizer that is made outside a graph", V1)
XLA = Feature("XLA", "`jit_compile=True`", TENSORFLOW)
JOIN = Feature("join", "A step while another rank waits in `join`")

FEATURES = tuple(each for each in globals().values() if isinstance(each, Feature))  # all the above


class Refusal(NamedTuple):
    pair: Tuple[Feature, Feature]
    frameworks: Tuple[str, ...]
    statement: str  # names both features. `check` fills in the values
    reason: str
    advice: str


REFUSALS = (
    *(
        Refusal(
            (PREDIVIDE, op),
            V1 + TORCH,
            "gradient_predivide_factor={factor} needs op=Average, not {op}",
            "Only an average has a division to split.",
            "Drop the factor.",
        )
        for op in (SUM, ADASUM, OTHER_OP)
    ),
    *(
        Refusal(
            (SHARDED, op),
            V1 + TORCH,
            "sharded=True needs op=Average or op=Sum, not {op}",
            "Shares are only summed or averaged.",
            "Drop `sharded=True`.",
        )
        for op in (ADASUM, OTHER_OP)
    ),
    *(
        Refusal(
            (LOW_RANK, op),
            V1 + TORCH,
            "Compression.low_rank needs op=Average or op=Sum, not {op}",
            "Only sums can be taken factor by factor.",
            "Use `Compression.fp16`.",
        )
        for op in (ADASUM, OTHER_OP)
    ),
    *(
        Refusal(
            (LOCAL_STEPS, op),
            op.frameworks,
            "sync_every={sync_every} needs op=Average, not {op}",
            "The ranks' weights are averaged.",
            "Drop `op`, and choose the learning rate for one rank's batch.",
        )
        for op in (SUM, ADASUM, OTHER_OP)
    ),
    Refusal(
        (LOCAL_STEPS, SHARDED),
        ALL,
        "sync_every={sync_every} cannot go with sharded=True",
        "A rank that steps alone needs all of the optimizer's state.",
        "Drop `sharded=True`.",
    ),
    Refusal(
        (AVERAGED_PASSES, ADASUM),
        V1,
        "op=Adasum cannot go with average_aggregated_gradients=True",
        "Adasum steps with the sum of the passes.",
        "Divide the loss by their number.",
    ),
    Refusal(
        (ACCUMULATION, EAGER),
        V1,
        "backward_passes_per_step={passes} needs graph mode, but this program is eager",
        "A v1 optimizer counts passes in its graph.",
        "Use a Keras optimizer.",
    ),
    Refusal(
        (SPARSE, PREDIVIDE),
        TENSORFLOW,
        "The gradient of {variable!r} is sparse, but gradient_predivide_factor is {factor}",
        "Sparse rows are gathered, so there is no sum to divide before.",
        "Pass `sparse_as_dense=True`.",
    ),
    Refusal(
        (SPARSE, OTHER_OP),
        V1 + TORCH,
        "The gradient of {variable!r} is sparse, but op is {op}",
        "Sparse rows are gathered, which gives only a sum or an average.",
        "Pass `sparse_as_dense=True`.",
    ),
    Refusal(
        (SHARDED, XLA),
        TENSORFLOW,
        "XLA cannot compile the update of an optimizer with sharded=True",
        "The update runs in memory that a host's ranks share.",
        "Pass `jit_compile=False`, or drop `sharded=True`.",
    ),
    Refusal(
        (SHARDED, JOIN),
        ALL,
        "Rank {rank} has called join(), but the optimizer has sharded=True",
        "Every rank updates a share in every step.",
        "Give all ranks the same number of steps, or drop `sharded=True`.",
    ),
)


def features_of(framework: Tuple[str, ...]) -> List[Feature]:
    return [each for each in FEATURES if set(framework) <= set(each.frameworks)]


def find_refusal(frameworks: Collection[str], features: Collection[Feature]) -> Optional[Refusal]:
    """The first row that keeps two of these features apart in one of the frameworks."""
    for row in REFUSALS:
        if set(row.pair) <= set(features) and set(row.frameworks) & set(frameworks):
            return row
    return None


def check(
    frameworks: Collection[str],
    features: Collection[Feature],
    error: Callable[[str], Exception] = ValueError,
    **values: Any,
) -> None:
    """Raises ``error`` unless the features go together."""
    row = find_refusal(frameworks, features)
    if row:
        advice = row.advice.replace("`", "")
        raise error(f"{row.statement.format(**values)}. {row.reason} {advice}")
