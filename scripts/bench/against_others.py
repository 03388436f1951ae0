"""The suites on the latest TensorFlow, on PyTorch and on Ray."""

from typing import Any, List

import earlier
from cases import MESSAGES, RESNET, TABLE, TORCH_SIZES, TRAINING
from contest import Contender, geometric_mean, hold, mean_row, print_table

MIRRORED = {"one call a tensor": "each", "one pack": "0", "packs of 4 MiB": str(4 << 20)}
SMALL_BUCKETS = "bucket view, 5 MiB buckets"
DDP = {
    "defaults": {},
    "bucket view": {"BUCKET_VIEW": "1"},
    SMALL_BUCKETS: {"BUCKET_VIEW": "1", "BUCKET_MIB": "5"},
}
DDP_FORMS = {
    "defaults": "ddp",
    "bucket view": "ddp",
    "bucket view, `allreduce_hook`": "hook",
    "bucket view, `hook_then_optimizer`": "fused",
}
# What our back end and hooks do to glibc's malloc by themselves.
KEPT_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
TUNED_GLOO = "DDP on Gloo, bucket view, 5 MiB buckets, our malloc settings"


def function(options: Any) -> None:
    names = options.cases or list(TABLE)
    contenders = {
        name: Contender("function_steps.py", [who, *names])
        for name, who in {"hvd_tf": "hvd_tf", **MIRRORED}.items()
    }
    times = hold(contenders, options.rounds)
    rows = []
    for name in names:
        mine, usual = times["hvd_tf"][name], times["one call a tensor"][name]
        best, setting = min((times[each][name], each) for each in MIRRORED)
        rows.append([name, mine, usual, best, setting, usual / mine, best / mine])
    header = ["Case", "hvd_tf", "Strategy, one call a tensor", "Strategy, best", "Its setting"]
    print_table(
        "In `tf.function`, against `MultiWorkerMirroredStrategy`",
        [*header, "Ratio to the first", "Ratio to best"],
        [*rows, mean_row(rows)] if len(rows) > 1 else rows,
    )


def torch(options: Any) -> None:
    """The cases choose among the sizes and the training step."""
    names = options.cases or [*TORCH_SIZES, *MESSAGES, TRAINING]
    if names != [TRAINING]:
        _torch_calls(options, [name for name in names if name != TRAINING])
    if TRAINING in names:
        _torch_training(options)


def _torch_calls(options: Any, names: List[str]) -> None:
    sums = [name for name in names if name in TORCH_SIZES]
    contenders = {who: Contender("torch_steps.py", [who, *names]) for who in ("ddp", "gloo")}
    contenders["hvd_tf"] = Contender("torch_steps.py", ["hvd_tf", *names])
    if options.commit:
        contenders["earlier"] = earlier.at(
            options.commit, Contender("torch_steps.py", ["ddp", *sums])
        )
    times = hold(contenders, options.rounds)
    header = [
        "Size",
        "Our back end",
        "Horovod's interface",
        "Gloo",
        "Back end's ratio",
        "Interface's ratio",
    ]
    for title, group in (
        ("allreduce in place", TORCH_SIZES),
        ("a round trip of send and receive", MESSAGES),
    ):
        rows: Any = []
        for name in filter(group.__contains__, names):
            *ours, gloo = (times[who][name] for who in ("ddp", "hvd_tf", "gloo"))
            rows.append([name, *ours, gloo, *(gloo / each for each in ours)])
        if rows:
            means = [geometric_mean(row[column] for row in rows) for column in (-2, -1)]
            print_table(
                f"PyTorch: {title}", header, [*rows, ["Geometric mean", "", "", "", *means]]
            )
    if options.commit and sums:
        earlier.compare(options.commit, times["ddp"], times["earlier"])


def _torch_training(options: Any) -> None:
    trainers = {"`DistributedOptimizer`": ("hvd_tf", {})}
    for form, who in DDP_FORMS.items():
        trainers[f"DDP on hvd_tf, {form}"] = (
            who,
            DDP["bucket view" if "view" in form else "defaults"],
        )
    stock = {f"DDP on Gloo, {setting}": ("gloo", env) for setting, env in DDP.items()}
    trainers.update(stock)
    trainers[TUNED_GLOO] = "gloo", {**DDP[SMALL_BUCKETS], **KEPT_HEAP}
    trainers["No communication, our malloc settings"] = "none", KEPT_HEAP
    contenders = {
        name: Contender("torch_steps.py", [who, TRAINING], env=env)
        for name, (who, env) in trainers.items()
    }
    ours = "DDP on hvd_tf, bucket view"
    if options.commit:
        contenders[f"{ours}, at {options.commit}"] = earlier.at(options.commit, contenders[ours])
    times = {name: each[TRAINING] for name, each in hold(contenders, options.rounds).items()}
    best = min(times[name] for name in stock)
    baselines = times["DDP on Gloo, defaults"], best, times[TUNED_GLOO]
    print_table(
        f"PyTorch: a {TRAINING}",
        ["Trainer", "ms", "Ratio to Gloo's defaults", "To its best", "To its best with our malloc"],
        [[name, ms, *(baseline / ms for baseline in baselines)] for name, ms in times.items()],
    )


def zero(options: Any) -> None:
    zeros = {
        **DDP,
        "bucket view, 5 MiB buckets, weights in buckets": {
            **DDP[SMALL_BUCKETS],
            "WEIGHT_VIEW": "1",
        },
    }
    trainers = {
        "`sharded=True`": ("hvd_tf", {"SHARDED": "1"}),
        "`sharded=False`": ("hvd_tf", {}),
        **{f"ZeRO on Gloo, {setting}": ("gloo", env) for setting, env in zeros.items()},
        "No communication": ("none", {}),
    }
    contenders = {
        name + rule: Contender("torch_steps.py", [who, "Adam"], env={**env, **fused})
        for name, (who, env) in trainers.items()
        for rule, fused in [("", {}), (", fused", {"FUSED": "1"})]
    }
    times = {name: each["Adam"] for name, each in hold(contenders, options.rounds).items()}
    rows: Any = [[name] for name in trainers]
    for rule in "", ", fused":
        best = min(times[name + rule] for name in trainers if name.startswith("ZeRO"))
        for row in rows:
            row += [times[row[0] + rule], best / times[row[0] + rule]]
    header = ["Trainer", "Adam", "Ratio to ZeRO's best", "Adam with `fused=True`", "Ratio"]
    print_table(f"PyTorch: a {TRAINING}, with Adam", header, rows)


def ray(options: Any) -> None:
    contenders = {
        "mpirun": Contender("torch_steps.py", ["hvd_tf", RESNET]),
        "Ray": Contender("torch_steps.py", ["ray", RESNET], None),
    }
    usual, under_ray = (each[RESNET] for each in hold(contenders, options.rounds).values())
    header = ["Case", "Under `mpirun`", "Under Ray", "Times as long"]
    print_table("Ray", header, [[RESNET, usual, under_ray, under_ray / usual]])
