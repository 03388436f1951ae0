"""The actor that is the job's key-value store, and carries the workers' messages to the driver."""

import asyncio
from typing import Any, Dict, List

import ray

from hvd_tf._core.bootstrap.store import Store


class Coordinator:
    def __init__(self, size: int) -> None:
        self._size = size
        self._arrivals = 0
        self._entries: Dict[str, str] = {}
        self._all_arrived = asyncio.Event()
        self._messages: List[Any] = []

    async def barrier(self, entries: Dict[str, str]) -> Dict[str, str]:
        """Returns the entries that all workers brought to this barrier."""
        everyones, all_arrived = self._entries, self._all_arrived
        everyones.update(entries)
        self._arrivals += 1
        if self._arrivals == self._size:
            self._arrivals, self._entries, self._all_arrived = 0, {}, asyncio.Event()
            all_arrived.set()
        await all_arrived.wait()
        return everyones

    async def put_message(self, message: Any) -> None:
        self._messages.append(message)

    async def take_messages(self) -> List[Any]:
        messages, self._messages = self._messages, []
        return messages


class CoordinatorStore(Store):
    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator

    def exchange(self, entries: Dict[str, str]) -> Dict[str, str]:
        return ray.get(self._coordinator.barrier.remote(entries))
