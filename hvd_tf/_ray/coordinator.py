"""The actor through which a job's workers reach each other before MPI is up, and their driver."""

import asyncio
from typing import Any, Dict, List


class Coordinator:
    def __init__(self, size: int) -> None:
        self._size = size
        self._arrivals = 0
        self._news: Dict[str, str] = {}
        self._everyone_here = asyncio.Event()
        self._mail: List[Any] = []

    async def meet(self, entries: Dict[str, str]) -> Dict[str, str]:
        """A barrier. Returns the entries that all workers brought to it."""
        news, everyone_here = self._news, self._everyone_here
        news.update(entries)
        self._arrivals += 1
        if self._arrivals == self._size:
            self._arrivals, self._news, self._everyone_here = 0, {}, asyncio.Event()
            everyone_here.set()
        await everyone_here.wait()
        return news

    async def post(self, message: Any) -> None:
        self._mail.append(message)

    async def collect(self) -> List[Any]:
        mail, self._mail = self._mail, []
        return mail
