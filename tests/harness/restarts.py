"""A job under `hvdrun --max-restarts`, and faults for it."""

import os
import random
import re
import signal
import time

from programs import restart_model

from harness.elastic import ElasticJob, send_signal
from harness.launch import ROOT, TESTS

PROGRAMS = TESTS / "programs"


def job_of(folder, hosts, program, restarts=10, flags=(), **options):
    env = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, TESTS, ROOT / "compat"]))}
    return ElasticJob(folder, hosts, program, ["--max-restarts", restarts, *flags], env, **options)


def recipe_job(folder, hosts, *arguments, **options):
    return job_of(folder, hosts, [PROGRAMS / "restart_recipes.py", *arguments], **options)


def resumed_from(job):
    """What hvdrun has said of each restart."""
    return re.findall(r"to go on from (.*)\.", job.output)


def chaos(folder, hosts, faults, seed, recipe="monitored"):
    """Kills and freezes ranks at random moments, in training and in recoveries."""
    draw, size = random.Random(seed), sum(hosts.values())
    counts, steps = dict.fromkeys(["kill", "freeze", "in a recovery"], 0), 40 * faults
    options = dict(restarts=faults, flags=["--gloo-timeout-seconds", 10])
    with recipe_job(folder, hosts, recipe, steps, 0.02, **options) as job:
        for attempt in range(1, faults + 1):
            job.wait_for('"event": "starts"', count=attempt * size)
            is_early = attempt > 1 and draw.random() < 0.3
            more = 0 if is_early else size * draw.randint(4, 25)
            job.wait_for('"event": "step"', count=len(job.events("step")) + more)
            time.sleep(draw.random() * 0.03)
            kind = draw.choices(["kill", "freeze"], [7, 1])[0]
            for victim in draw.sample(job.events("starts")[-size:], draw.randint(1, size - 1)):
                send_signal(victim, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
            counts[kind] += 1
            counts["in a recovery"] += is_early
        rate = (lambda step: restart_model.RATE / 2 ** (step // 4),) * recipe.endswith("fit")
        job.finish(lambda steps: restart_model.alone(steps, 1, *rate), 1e-9)
        assert len(resumed_from(job)) == faults and "first line" not in job.output, job.output
        return counts, steps
