"""The actor that is one worker of an elastic job, and the driver's end of it."""

import base64
import contextlib
import json
import os
import queue
import select
import threading
from typing import Any, Callable, Dict, Optional

import cloudpickle
import ray
from ray.exceptions import RayError, RayTaskError

from hvd_tf._core.bootstrap import driver_link, startup
from hvd_tf._core.bootstrap.driver_link import HEARTBEAT_SECONDS, Message
from hvd_tf._elastic.worker import Process, Worker


def log(info: Dict[str, Any]) -> None:
    """On a worker of an elastic job, passes a dict to each of the ``callbacks`` of ``run``.

    Args:
        info: It must be picklable.

    Example:
        >>> ray_logger.log({"loss": loss})
    """
    if driver_link.exists():
        driver_link.connect().tell("log", info=base64.b64encode(cloudpickle.dumps(info)).decode())


class ElasticWorker:
    """Its three methods run at the same time. Two of them relay the worker's pipes."""

    def __init__(self, env: Dict[str, Any]) -> None:
        (incoming, self._to_worker), (self._from_worker, outgoing) = os.pipe(), os.pipe()
        os.environ.update({name: str(value) for name, value in env.items()})
        os.environ[driver_link.VARIABLE] = f"/proc/self/fd/{incoming} /proc/self/fd/{outgoing}"

    def run(self, function: Callable[[], Any]) -> Any:
        result = function()
        startup.shutdown()
        driver_link.connect().ask("leave")
        return result

    def read(self) -> bytes:
        is_readable = select.select([self._from_worker], [], [], HEARTBEAT_SECONDS)[0]
        return os.read(self._from_worker, 1 << 16) if is_readable else b""

    def write(self, message: Message) -> None:
        with open(self._to_worker, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(message).encode() + b"\n")


class ActorProcess(Process):
    def __init__(
        self, worker: Worker, options: Dict[str, Any], env: Dict[str, Any], function: Any
    ) -> None:
        self._worker = worker
        actor: Any = ray.remote(ElasticWorker)
        self._actor = actor.options(max_concurrency=3, **options).remote(env)
        self._outgoing: queue.SimpleQueue[Optional[Message]] = queue.SimpleQueue()
        self._call = self._actor.run.remote(function)
        self._is_killed = False
        for target in self._read, self._write:
            threading.Thread(target=target, name=f"hvd_tf {worker}", daemon=True).start()

    def send(self, message: Message) -> None:
        self._outgoing.put(message)

    def kill(self) -> None:
        self._is_killed = True

    def _write(self) -> None:
        """Each call is awaited, since an actor with threads takes them in any order."""
        with contextlib.suppress(RayError):
            for message in iter(self._outgoing.get, None):
                ray.get(self._actor.write.remote(message))

    def _read(self) -> None:
        worker, status = self._worker, None
        try:
            reading = self._actor.read.remote()
            while not self._is_killed:
                done = ray.wait([reading, self._call], timeout=0.1)[0]
                if done == [reading]:
                    worker.feed(ray.get(reading))
                    reading = self._actor.read.remote()
                elif done:
                    worker.emit(worker, {"kind": "result", "result": ray.get(self._call)})
                    status = 0
                    break
        except RayTaskError as error:
            worker.emit(worker, {"kind": "raised", "text": str(error)})
            status = 1
        except RayError:  # the actor has died
            pass
        finally:
            self._outgoing.put(None)
            worker.report_exit(status)
            ray.kill(self._actor)
