"""What a job needs in place of mpirun: a way for all ranks to swap keys and values."""

import abc
from typing import Dict


class Store(abc.ABC):
    """One rank's connection to the store. Calls come from one thread at a time, not always the
    main one, and until the process ends: MPI_Finalize may run one more exchange.
    """

    @abc.abstractmethod
    def exchange(self, entries: Dict[str, str]) -> Dict[str, str]:
        """Waits for all ranks to call it, and returns the entries that they have brought.

        It should be one request, since a request for each key would grow with the job's size
        squared. If it raises, MPI's start fails.
        """

    def leave(self) -> bool:
        """Runs at exit. False if a rank has died, since MPI_Finalize would wait for it."""
        return True
