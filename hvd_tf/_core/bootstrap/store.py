"""What a job needs in place of mpirun: a key-value store that all ranks can reach."""

import abc
from typing import Optional


class Store(abc.ABC):
    """One rank's connection to the store. Calls come from one thread at a time, not always the
    main one, and until the process ends: MPI_Finalize may run one more barrier.
    """

    @abc.abstractmethod
    def set(self, key: str, value: str) -> None:
        """Stores a value. Other ranks need to see it only after the next barrier."""

    @abc.abstractmethod
    def get(self, key: str) -> Optional[str]:
        """The value that any rank set before the last barrier, or None. It must not wait."""

    @abc.abstractmethod
    def barrier(self) -> None:
        """Returns when all ranks have called it equally often. If it raises, MPI's start fails."""

    def leave(self) -> bool:
        """Runs at exit. False if a rank has died, since MPI_Finalize would wait for it."""
        return True
