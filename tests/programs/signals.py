"""Jobs that handle signals. The first argument names the scenario."""

import os
import signal
import sys
import time

from harness.arrays import allreduce

import hvd_tf as hvd


def say(text):
    os.write(1, f"{text}\n".encode())


def ready():
    say(f"ready, pid {os.getpid()}")


def reports():
    seen = []
    for name in ["SIGUSR1", "SIGUSR2", "SIGALRM", "SIGABRT", "SIGCONT"]:
        signal.signal(getattr(signal, name), lambda *_, n=name: seen.append(n) or say(f"got {n}"))
    ready()
    while "SIGCONT" not in seen:
        time.sleep(0.02)
    assert allreduce(1) == hvd.size()


def saves(others, seconds):
    """Rank 0 saves in its handler. The others leave at once, in the way that `others` names."""

    def save(number, _):
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)
        time.sleep(float(seconds))
        say(f"saved after {signal.Signals(number).name}")
        sys.exit(128 + number)

    def raise_system_exit(*_):
        raise SystemExit(143)

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    handlers = {
        "exit": lambda *_: sys.exit(143),
        "exit 1": lambda *_: sys.exit(1),
        "raise": raise_system_exit,
        "exception": lambda *_: 1 / 0,
    }
    handler = save if hvd.rank() == 0 else handlers.get(others)
    for number in numbers if handler else []:
        signal.signal(number, handler)
    allreduce(1)
    ready()
    while True:
        time.sleep(0.02)


def is_warned_late():
    """Rank 1's script has ended by the time that the signal reaches it."""
    signal.signal(signal.SIGUSR1, lambda *_: None)
    pids = hvd.allgather_object(os.getpid())
    if hvd.rank() == 0:
        for _ in range(10):
            time.sleep(0.1)
            os.kill(pids[1], signal.SIGUSR1)
        say("saved")


def reads_a_caught_exit_later():
    try:
        sys.exit(3)
    except SystemExit as error:
        caught = error
    time.sleep(1.5 * hvd.rank())
    return caught.code


if __name__ == "__main__":
    hvd.init()
    globals()[sys.argv[1]](*sys.argv[2:])
