"""The ``hvdrun`` command."""

import argparse
import importlib.util
import itertools
import re
import shlex
import signal
import sys
from typing import Dict, List, NoReturn, Tuple

from hvd_tf._core import features
from hvd_tf._elastic.discovery import HostDiscovery
from hvd_tf._elastic.policy import Policy
from hvd_tf._launcher import flags, hosts, output, plan
from hvd_tf._launcher.elastic.launch import ElasticLaunch
from hvd_tf._launcher.elastic.script import choose_discovery
from hvd_tf._launcher.launch import launch

HOROVOD_VERSION = "0.28.1"


def main(as_horovodrun: bool = False) -> NoReturn:
    parser = flags.parser(HOROVOD_VERSION if as_horovodrun else None)
    arguments = parser.parse_args()
    if arguments.check_build:
        print(_what_is_available())
        sys.exit(0)
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        parser.error("give the command to run, as in: hvdrun -np 2 python train.py")
    strays = [word.strip(",") for word in itertools.takewhile(_reads_as_hosts, command)]
    if arguments.hosts and strays:
        listed = ",".join(filter(None, [arguments.hosts.rstrip(","), *strays]))
        parser.error(f"put commas between the hosts, and no spaces, as in: -H {listed}")
    if re.match(r"[A-Za-z_]\w*=", command[0]):  # horovodrun gave the command to a shell
        command = ["env", *command]
    if arguments.num_proc is None and not plan.is_in_allocation():
        parser.error("say how many processes to start, with -np")
    # Until the job starts, and takes the signals over. Exiting removes our temporary files.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        job_plan = _plan(arguments)
        if not _is_elastic(arguments):
            sys.exit(launch(job_plan, command, forwards_signals=True))
        job = ElasticLaunch(job_plan, *_elastic_settings(arguments), command)
        job.take_over_signals()
        sys.exit(job.run())
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(f"hvdrun: {error}")
    finally:
        output.drop_unwritten()


def horovodrun() -> NoReturn:
    main(as_horovodrun=True)


def _reads_as_hosts(word: str) -> bool:
    """A bare name may be the program, so it takes a count or a comma."""
    entries = filter(None, word.split(","))
    return (":" in word or "," in word) and all(map(hosts.is_entry, entries))


def _plan(arguments: argparse.Namespace) -> plan.Plan:
    if arguments.config_file:
        flags.apply_config(arguments, arguments.config_file)

    def given(names: List[str]) -> List[str]:
        return [f"--{x}" for x in names if getattr(arguments, flags.attribute(x)) is not None]

    for name, value in vars(arguments).items():
        if isinstance(value, (int, float)) and value < 0:
            raise ValueError(f"--{name.replace('_', '-')} must not be negative, but is {value}.")
    if arguments.max_restarts is not None and given(flags.NOT_FOR_RESTARTS):
        others = ", ".join(given(flags.NOT_FOR_RESTARTS))
        raise ValueError(f"--max-restarts keeps the job's size, so it does not go with {others}.")
    ignored = given(flags.IGNORED + ([] if _is_elastic(arguments) else flags.ELASTIC))
    if ignored:
        print(f"hvdrun: hvd_tf has no use for {', '.join(ignored)}. Ignored.", file=sys.stderr)
    return plan.Plan(
        {}
        if _is_elastic(arguments)
        else plan.place(arguments.num_proc, arguments.hosts, arguments.hostfile),
        arguments.ssh_port,
        arguments.ssh_identity_file,
        plan.interface_names(arguments.network_interfaces or []),
        shlex.split(arguments.binding_args) + shlex.split(arguments.mpi_args),
        arguments.start_timeout,
        arguments.output_filename,
        arguments.prefix_output_with_timestamp,
        arguments.verbose,
        _variables(arguments),
    )


def _is_elastic(arguments: argparse.Namespace) -> bool:
    """Whether the elastic driver runs the job, as it does for restarts too."""
    asking = arguments.min_np, arguments.host_discovery_script, arguments.max_restarts
    return any(each is not None for each in asking)


def _elastic_settings(arguments: argparse.Namespace) -> Tuple[Policy, HostDiscovery]:
    discovery = choose_discovery(
        arguments.host_discovery_script,
        arguments.slots_per_host,
        arguments.num_proc,
        arguments.hosts,
        arguments.hostfile,
    )
    size = arguments.min_np or 1 if arguments.num_proc is None else arguments.num_proc
    if arguments.num_proc is None and arguments.max_restarts is not None:
        size = sum(discovery.find_available_hosts_and_slots().values())
    policy = Policy(
        size,
        arguments.min_np,
        arguments.max_np,
        arguments.elastic_timeout,
        arguments.gloo_timeout_seconds,
        arguments.reset_limit,
        arguments.blacklist_cooldown_range,
        arguments.max_restarts,
    )
    return policy, discovery


def _variables(arguments: argparse.Namespace) -> Dict[str, str]:
    check = arguments.stall_check
    values = {
        "HOROVOD_TIMELINE": arguments.timeline_filename,
        "HOROVOD_TIMELINE_MARK_CYCLES": arguments.timeline_mark_cycles,
        "HOROVOD_STALL_CHECK_DISABLE": None if check is None else int(not check),
        "HOROVOD_STALL_CHECK_TIME_SECONDS": arguments.stall_check_warning_time_seconds,
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": arguments.stall_check_shutdown_time_seconds,
        "NCCL_IB_DISABLE": 1 if arguments.tcp else None,
    }
    return {name: str(value) for name, value in values.items() if value is not None}


def _what_is_available() -> str:
    """The output of --check-build. It has Horovod's wording, because scripts search it."""
    has = importlib.util.find_spec
    blocks = {
        "Frameworks": {"TensorFlow": has("tensorflow"), "PyTorch": has("torch"), "MXNet": False},
        "Controllers": {"MPI": True, "Gloo": False},
        "Tensor Operations": dict(NCCL=features.nccl_built(), DDL=0, CCL=0, MPI=1, Gloo=0),
    }
    lines = [f"Horovod v{HOROVOD_VERSION}:"]
    for title, items in blocks.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if found else ' '}] {name}" for name, found in items.items()]  # type: ignore[attr-defined]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
