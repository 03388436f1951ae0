"""The suites on elastic jobs."""

import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any, Dict, List

from cases import CHAIN, RESNET, TRAINING
from contest import FOLDER, SEARCH_PATH, Contender, hold, print_table
from harness.elastic import ElasticJob, send_signal
from on_links import LINKS, limit_ms, on_link, one_rank_each
from series import Series, ratio

KILL_PERIOD = 60


def fixed_and_elastic(names: Any, layout: Any) -> Dict[str, Contender]:
    fixed = Contender("elastic_steps.py", names, layout)
    return {"fixed": fixed, "elastic": fixed._replace(is_elastic=True)}


class Torchrun(ElasticJob):
    """In a network namespace, since it listens on every address."""

    def _command(self, folder: Path) -> Any:
        super()._command(folder)
        # Otherwise Gloo finds the last attempt's addresses in the store, and fails.
        self._env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        flags = ["--nproc-per-node=3", "--max-restarts=3", "--standalone"]
        return [sys.executable, "-m", "torch.distributed.run", *flags, *self._program[-2:]]


def seconds_to_resume(launcher: Any, hosts: Dict[str, int], who: str, size_after: int) -> float:
    program, env = [FOLDER / "elastic_recovery.py", who], {"PYTHONPATH": SEARCH_PATH}
    with tempfile.TemporaryDirectory() as folder:
        job = launcher(Path(folder), hosts, program, ["--min-np", 2], env, max(2, len(hosts)))
        with job:
            ranks = job.wait_until_training(3)
            time.sleep(1)
            start = time.time()
            send_signal(ranks[0], signal.SIGKILL)
            return job.wait_until_training(size_after, start)[0]["time"] - start


def recovery(options: Any) -> None:
    fixed, elastic = hold(fixed_and_elastic([TRAINING], 2), options.rounds).values()
    row = [TRAINING, fixed[TRAINING], elastic[TRAINING], elastic[TRAINING] / fixed[TRAINING]]
    print_table("With no faults", ["Case", "Fixed", "Elastic", "Times as long"], [row])
    jobs: Dict[str, Any] = {
        "hvd_tf, one host": (ElasticJob, {"alpha": 3}, "hvd_tf", 2),
        "hvd_tf, three hosts": (ElasticJob, dict(alpha=1, beta=1, gamma=1), "hvd_tf", 2),
        "`torchrun`'s restart, one host": (Torchrun, {"alpha": 3}, "torchrun", 3),
    }
    rows = [
        [name, Series([seconds_to_resume(*job) for _ in range(options.launches)], True)]
        for name, job in jobs.items()
    ]
    print_table("From SIGKILL to the end of the next step", ["Three workers", "Seconds"], rows)


def under_kills(kills: int) -> List[Any]:
    """Counts from one kill to the next. The ranks take turns."""
    program, flags = [FOLDER / "elastic_restarts.py", "endless"], ["--max-restarts", kills]
    with tempfile.TemporaryDirectory() as folder:
        job = ElasticJob(
            Path(folder), {"localhost": 2}, program, flags, {"PYTHONPATH": SEARCH_PATH}
        )
        with job:
            ranks, starts = job.wait_until_training(2), []
            time.sleep(5)
            for kill in range(kills):
                starts.append(time.time())
                send_signal(ranks[kill % 2], signal.SIGKILL)
                ranks = job.wait_until_training(2, starts[-1])
                time.sleep(max(0, starts[-1] + KILL_PERIOD - time.time()))
            steps = [(event["time"], event["step"]) for event in job.events("step")]
            if job.output.count("hands over its state") < kills or "first line" in job.output:
                sys.exit("\n".join(x for x in job.output.splitlines() if x.startswith("hvdrun")))
    times = sorted(
        {step: when for when, step in reversed(steps)}.values()
    )  # when each was first done
    gaps = sorted(later - earlier for earlier, later in zip(times, times[1:]))
    usual = 1 / mean(gaps[:-kills])
    rate = sum(0 < when - starts[0] <= kills * KILL_PERIOD for when in times) / kills / KILL_PERIOD
    return [TRAINING, usual, rate, 100 * rate / usual, mean(gaps[-kills:])]


def restarts(options: Any) -> None:
    plain = Contender("elastic_restarts.py", ["steps"])
    contenders = {"plain": plain, "restarts": plain._replace(restarts=1)}
    theirs, ours = hold(contenders, options.rounds).values()
    rows = [[case, theirs[case], ours[case], ours[case] / theirs[case]] for case in theirs]
    print_table("With no faults", ["Case", "Plain", "`--max-restarts`", "Times as long"], rows)


def kills(options: Any) -> None:
    header = ["Case", "Steps a second between kills", "Over all", "% kept", "Seconds for a restart"]
    count = max(2, options.launches // 2 * 2)
    print_table(f"With a kill every {KILL_PERIOD} s", header, [under_kills(count)])


def carriers(options: Any) -> None:
    rows = []
    names = [RESNET, "one float", CHAIN]
    for hosts in [*options.hosts, None]:
        contenders = fixed_and_elastic(names, one_rank_each(hosts or 2))
        contenders = on_link(contenders, LINKS[hosts]) if hosts else contenders
        fixed, elastic = hold(contenders, options.rounds).values()
        for name in names:
            share = (
                ratio(100 * limit_ms(name, hosts, LINKS[hosts]), elastic[name])
                if hosts and name == RESNET
                else ""
            )
            where = f"{hosts} hosts" if hosts else "2 hosts, no limit and no delay"
            rows.append(
                [where, name, fixed[name], elastic[name], elastic[name] / fixed[name], share]
            )
    header = ["Hosts", "Case", "Fixed, on MPI", "Elastic, on UCX", "Times as long", "% of limit"]
    print_table("Elastic jobs between hosts", header, rows)
