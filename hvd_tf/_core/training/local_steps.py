"""What the frameworks' ``sync_every`` shares.

A *round* is the updates that each rank takes alone, and ends when the ranks combine their weights.
Without compression they average them. With it, each rank keeps the last combined weights as its
*anchor*, and sends its change since then. A round goes without compression if some rank has no
valid anchor: at first, after a rank was absent, and after anything but the optimizer has written
to the weights, since such a jump must not be approximated.
"""

import warnings


def check_rule(optimizer_class: type, sync_every: int) -> None:
    names = {each.__name__.replace("Optimizer", "") for each in optimizer_class.__mro__}
    if sync_every > 1 and names & {"Ftrl", "AdagradDA"}:
        raise ValueError(
            f"sync_every={sync_every} cannot go with {optimizer_class.__name__}, which computes "
            "each weight afresh from its own state, and so would undo the averaging. Use Adagrad."
        )


def warn_if_unfinished(updates: int, sync_every: int) -> None:
    """For an optimizer that is gone, and has made so many updates since it last combined."""
    if updates:
        warnings.warn(
            f"With sync_every={sync_every}, the last {updates} updates were never combined, so "
            "each rank ended with weights of its own. Call hvd.join() on every rank after the "
            "training loop, before anything saves or evaluates the model.",
            stacklevel=1,
        )
