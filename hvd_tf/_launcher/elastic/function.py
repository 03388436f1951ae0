"""``hvd_tf.run`` for an elastic job. Run as a program, this is each of its workers."""

import base64
import pickle
from typing import Any, Dict, List, Tuple

import cloudpickle

from hvd_tf._core.bootstrap import driver_link
from hvd_tf._core.bootstrap.driver_link import Message
from hvd_tf._elastic.worker import Worker
from hvd_tf._launcher import worker as fixed_worker


class TaskChannel:
    """Hands the task to each worker, and collects the results of those that finish."""

    def __init__(self, task: bytes) -> None:
        self._task = base64.b64encode(task).decode()
        self._results: Dict[Tuple[Any, int], str] = {}

    def receive(self, worker: Worker, message: Message) -> None:
        if message["kind"] == "task":
            worker.process.send({"kind": "task", "task": self._task})
        elif worker.rank is not None:
            self._results[worker.rank, worker.number] = message["result"]

    def results(self) -> List[Any]:
        return [pickle.loads(base64.b64decode(text)) for _, text in sorted(self._results.items())]


def _main() -> None:
    link = driver_link.connect()
    function, args, kwargs = fixed_worker.unpack(base64.b64decode(link.ask("task")["task"]))
    result = cloudpickle.dumps(function(*args, **kwargs))
    link.tell("result", result=base64.b64encode(result).decode())


if __name__ == "__main__":
    _main()
