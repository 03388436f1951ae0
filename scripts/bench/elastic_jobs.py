"""The suites on elastic jobs."""

import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, Dict

from cases import CHAIN, RESNET, TRAINING
from contest import FOLDER, SEARCH_PATH, Contender, hold, print_table
from harness.elastic import ElasticJob, send_signal
from on_links import LINKS, limit_ms, on_link, one_rank_each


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
    fixed, elastic = hold(fixed_and_elastic([TRAINING], 2), options.launches).values()
    row = [TRAINING, fixed[TRAINING], elastic[TRAINING], elastic[TRAINING] / fixed[TRAINING]]
    print_table("With no faults", ["Case", "Fixed", "Elastic", "Times as long"], [row])
    jobs: Dict[str, Any] = {
        "hvd_tf, one host": (ElasticJob, {"alpha": 3}, "hvd_tf", 2),
        "hvd_tf, three hosts": (ElasticJob, dict(alpha=1, beta=1, gamma=1), "hvd_tf", 2),
        "`torchrun`'s restart, one host": (Torchrun, {"alpha": 3}, "torchrun", 3),
    }
    rows = [
        [name, median(seconds_to_resume(*job) for _ in range(options.launches))]
        for name, job in jobs.items()
    ]
    print_table("From SIGKILL to the end of the next step", ["Three workers", "Seconds"], rows)


def carriers(options: Any) -> None:
    rows = []
    names = [RESNET, "one float", CHAIN]
    for hosts in [*options.hosts, None]:
        contenders = fixed_and_elastic(names, one_rank_each(hosts or 2))
        contenders = on_link(contenders, LINKS[hosts]) if hosts else contenders
        fixed, elastic = hold(contenders, options.launches).values()
        for name in names:
            share = (
                100 * limit_ms(name, hosts, LINKS[hosts]) / elastic[name]
                if hosts and name == RESNET
                else ""
            )
            where = f"{hosts} hosts" if hosts else "2 hosts, no limit and no delay"
            rows.append(
                [where, name, fixed[name], elastic[name], elastic[name] / fixed[name], share]
            )
    header = ["Hosts", "Case", "Fixed, on MPI", "Elastic, on UCX", "Times as long", "% of limit"]
    print_table("Elastic jobs between hosts", header, rows)
