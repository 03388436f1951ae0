"""How gradients are reduced: the options of every optimizer and tape, checked in one place."""

import dataclasses
import math
import numbers
import warnings
from typing import Any, Collection, FrozenSet, Mapping, Optional

from hvd_tf._core import reductions
from hvd_tf._core.compression import NoneCompressor
from hvd_tf._core.process_sets import global_process_set, id_of
from hvd_tf._core.training import combinations
from hvd_tf._core.training.combinations import Feature
from hvd_tf._core.training.low_rank import LowRank, is_count

_MAIN_OPS = (reductions.Average, reductions.Sum, reductions.Adasum)


@dataclasses.dataclass(frozen=True)
class ReductionOptions:
    """The fields have the names of the public arguments. Bad values raise ``ValueError``."""

    device_dense: str = ""
    device_sparse: str = ""
    compression: Any = NoneCompressor
    sparse_as_dense: bool = False
    op: int = reductions.Average
    gradient_predivide_factor: float = 1.0
    groups: Any = None  # None, a number of groups, or lists of variables
    process_set: Any = global_process_set
    scale_local_gradients: bool = True
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False
    sharded: bool = False
    check_replicas: bool = True
    sync_every: int = 1

    @classmethod
    def from_arguments(
        cls, arguments: Mapping[str, Any], drops_unused_factor: bool = False
    ) -> "ReductionOptions":
        """Picks the options out of a public function's ``locals()``.

        Horovod's Keras optimizers take a predivide factor with Sum, and their scripts must keep
        running. ``drops_unused_factor`` therefore makes that mistake a warning.
        """
        given = {f.name: arguments[f.name] for f in dataclasses.fields(cls) if f.name in arguments}
        op = given["op"] = reductions.choose(given.get("op"))
        if arguments.get("num_groups"):
            warnings.warn("num_groups is deprecated; use groups.", DeprecationWarning, stacklevel=3)
            if given.get("groups") is None:
                given["groups"] = arguments["num_groups"]
        factor = given.get("gradient_predivide_factor", 1)
        if drops_unused_factor and op != reductions.Average and factor != 1:
            warnings.warn(
                f"gradient_predivide_factor={factor} needs op=Average, not {reductions.NAMES[op]}. "
                "It has no effect.",
                stacklevel=3,
            )
            del given["gradient_predivide_factor"]
        return cls(**given)

    def __post_init__(self) -> None:
        reductions.choose(self.op)
        id_of(self.process_set)
        factor, groups = self.gradient_predivide_factor, self.groups
        if not 0 < _number(factor) < math.inf:
            raise ValueError(f"gradient_predivide_factor must be positive, not {factor!r}.")
        is_number = isinstance(groups, numbers.Integral) and int(groups) > 0
        if not (groups is None or is_number or isinstance(groups, (list, tuple))):
            raise ValueError(f"groups must be a positive number or lists of variables: {groups!r}.")
        if self.compression is LowRank:
            raise ValueError("Compression.low_rank needs a rank, as in Compression.low_rank(4).")
        if not all(hasattr(self.compression, method) for method in ("compress", "decompress")):
            raise ValueError(
                f"compression must have compress and decompress methods, as "
                f"hvd.Compression.fp16 does, but is {self.compression!r}."
            )
        passes = _number(self.backward_passes_per_step)
        if not (passes >= 1 and passes.is_integer()):
            raise ValueError(
                "backward_passes_per_step must be 1, 2, 3 and so on, "
                f"not {self.backward_passes_per_step!r}."
            )
        if self.sharded not in (False, True):
            raise ValueError(f"sharded must be True or False, not {self.sharded!r}.")
        if not is_count(self.sync_every):
            raise ValueError(f"sync_every must be 1, 2, 3 and so on, not {self.sync_every!r}.")
        self.check(combinations.ALL)

    @property
    def features(self) -> FrozenSet[Feature]:
        """Those that the options alone show. The others depend on the model or on the script."""
        is_used = {
            combinations.SUM: self.op == reductions.Sum,
            combinations.ADASUM: self.op == reductions.Adasum,
            combinations.OTHER_OP: self.op not in _MAIN_OPS,
            combinations.COMPRESSION: self.compression is not NoneCompressor and not self.low_rank,
            combinations.LOW_RANK: self.low_rank,
            combinations.LOCAL_STEPS: self.sync_every > 1,
            combinations.PREDIVIDE: self.gradient_predivide_factor != 1,
            combinations.ACCUMULATION: self.passes > 1,
            combinations.AVERAGED_PASSES: self.average_aggregated_gradients,
            combinations.GROUPS: self.groups is not None,
            combinations.SPARSE_AS_DENSE: self.sparse_as_dense,
            combinations.PROCESS_SET: self.process_set is not global_process_set,
            combinations.SHARDED: self.sharded,
        }
        return frozenset(feature for feature, used in is_used.items() if used)

    def check(self, frameworks: Collection[str], *others: Feature, **details: Any) -> None:
        """``combinations.check``, for these options and the ``others`` that have come to light."""
        combinations.check(
            frameworks,
            self.features.union(others),
            op=reductions.NAMES[self.op],
            factor=self.gradient_predivide_factor,
            passes=self.passes,
            sync_every=self.sync_every,
            **details,
        )

    @property
    def passes(self) -> int:
        return int(self.backward_passes_per_step)

    @property
    def low_rank(self) -> Optional[LowRank]:
        return self.compression if isinstance(self.compression, LowRank) else None

    @property
    def prescale(self) -> float:
        return 1 / self.gradient_predivide_factor

    @property
    def postscale(self) -> float:
        return self.gradient_predivide_factor


def _number(value: Any) -> float:
    """NaN, which fails every comparison, for what is not a number."""
    return float(value) if hasattr(value, "__float__") else math.nan
