"""``join``, and the catching up of the ranks that have missed updates meanwhile.

An optimizer's votes show who has joined. So afterwards each rank offers the replicas that it has
updated without some peers, and of each replica, the offer that the most ranks missed is sent.
"""

import collections
from typing import Any, Counter, Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch

from hvd_tf._core import job, objects
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._torch import compat
from hvd_tf._torch.ops import join as join_op
from hvd_tf._torch.training import exchange, replica, state
from hvd_tf._torch.training.companions import Companions
from hvd_tf._torch.training.replica import Replica

_NAME = "catching up after join"


@compat.eager
def join(device: int = -1) -> int:
    """Says that this rank has no more data, and waits until all have. Returns the last to join.

    Meanwhile it adds nothing to the others' allreduces. An average still divides by all ranks.

    If this rank has missed steps of a ``DistributedOptimizer``, it then gets the weights of a rank
    that took them all, with the model's buffers and the state of the optimizer, of its schedulers
    and of its ``GradScaler``. With ``sync_every``, the ranks first combine the updates of their
    unfinished round.

    Args:
        device: Changes nothing, since a rank that has joined needs no memory.

    Raises:
        HorovodInternalError: A rank has left, or cannot tell where what it missed belongs.

    Example:
        >>> for batch in my_batches:
        ...     train_on(batch)
        >>> hvd.join()
    """
    exchange.abandon_all()
    last = join_op.run()
    replicas = replica.existing()
    _, by_rank, unfinished = _survey(replicas)
    if any(unfinished):
        with torch.inference_mode(False):
            _finish_rounds(replicas, sum(by_rank, []), unfinished)
        _, by_rank, _ = _survey(replicas)
    if not any(by_rank):
        return last
    # Companions collects the garbage, so the next offers show which models the script has dropped.
    companions, replicas = Companions(), replica.existing()
    offered, by_rank, _ = _survey(replicas)
    for each in offered.values():
        each.mark_caught_up()
    # New state must be trainable later, also if the script joins while it evaluates.
    with torch.inference_mode(False), torch.no_grad():
        _catch_up(_newest(sum(by_rank, []), last), offered, replicas, companions)
    return last


class _Offer(NamedTuple):
    source: int
    last_vote: int  # tells the source's offers apart
    members: Tuple[int, ...]
    behind: List[int]
    number: int
    place: Tuple[str, int, int]
    forms: List[Any]
    changed: List[bool]
    held: List[int]  # the numbers of the optimizers that the source still uses
    lookalikes: int  # how many of those have this name and these forms


def _survey(replicas: List[Replica]) -> Tuple[Dict[int, Replica], Any, Any]:
    """This rank's offered replicas, and by rank, the offers and the uncombined updates."""
    offered = {each.last_vote: each for each in replicas if each.is_ahead}
    unfinished = {name: each.rounds.updates for name, each in _unfinished(replicas).items()}
    mine = [_offer(each, replicas) for each in offered.values()], unfinished
    by_rank, everyones = zip(*objects.allgather_object(mine, name=_NAME))
    return offered, by_rank, everyones


def _unfinished(replicas: List[Replica]) -> Dict[Any, Replica]:
    """Those in the middle of a round, by names that the ranks share.

    A name is the set's ranks, the first parameter's name, the optimizer's number, and a count that
    serves until it has one. Its place would not do, since a rank may have built more optimizers.
    """
    found: Dict[Any, Replica] = {}
    counts: Counter[Any] = collections.Counter()
    for each in replicas:
        if each.rounds and each.rounds.updates and each.process_set.process_set_id is not None:
            name = tuple(each.process_set.ranks), each.identity.place[0], each.identity.number
            counts[name] += 1
            found[(*name, counts[name])] = each
    return found


def _finish_rounds(replicas: List[Replica], offers: List[_Offer], unfinished: Any) -> None:
    """A rank that has missed a round has stale weights, so it only waits in another join."""
    mine = _unfinished(replicas)
    for name in sorted(set().union(*unfinished)):
        alike = [x for x in offers if (x.members, x.place[0]) == name[:2]]
        stale = {rank for x in alike if name[2] in (0, x.number) for rank in x.behind}
        if name in mine and job.rank() in stale:
            mine[name].rounds.restart()
        elif name in mine:
            mine[name].rounds.finish(mine[name].parameters())
            # Those with fewer steps also get the state of the optimizer and of its schedulers.
            steps = {rank: unfinished[rank].get(name, 0) * (rank not in stale) for rank in name[0]}
            behind = [rank for rank in steps if steps[rank] < max(steps.values())]
            if behind and job.rank() not in behind:
                mine[name].note_update(behind, [])
        join_op.run()


def _offer(own: Replica, replicas: List[Replica]) -> _Offer:
    weights, identity = own.parameters(), own.identity
    changed = [id(p) in own.changed for p in weights]
    members = tuple(own.process_set.ranks)
    held = [each for each in _in_use(replicas, members) if each.identity.is_agreed]
    return _Offer(
        job.rank(),
        own.last_vote,
        members,
        own.behind,
        identity.number,
        identity.place,
        _forms(own),
        changed,
        [each.identity.number for each in held],
        sum(_looks(each) == _looks(own) for each in held),
    )


def _in_use(replicas: List[Replica], members: Tuple[int, ...]) -> List[Replica]:
    """Of several on the same parameters, only the newest counts."""
    replicas = [each for each in replicas if tuple(each.process_set.ranks) == members]
    return [each for each in replicas if not replica.successor(each, replicas)]


def _looks(own: Replica) -> Tuple[str, List[Any]]:
    return own.identity.place[0], _forms(own)


def _forms(own: Replica) -> List[Any]:
    return [None if torch.nn.parameter.is_lazy(p) else list(p.shape) for p in own.parameters()]


def _newest(offers: List[_Offer], last: int) -> List[_Offer]:
    """One for each optimizer, in the order of their last steps, since they may share weights."""

    def age(offer: _Offer) -> Tuple[int, bool, int, int]:
        return len(offer.behind), offer.source == last, -offer.source, offer.last_vote

    newest = {(offer.members, offer.number): offer for offer in sorted(offers, key=age)}
    return sorted(newest.values(), key=age)


def _catch_up(
    offers: List[_Offer],
    offered: Dict[int, Replica],
    replicas: List[Replica],
    companions: Companions,
) -> None:
    problems = []
    for offer in offers:
        source = offered[offer.last_vote] if offer.source == job.rank() else None
        target = None
        try:
            target = _counterpart(offer, replicas) if job.rank() in offer.behind else None
        except LookupError as error:  # the peers still send
            problems.append(str(error))
        rest = _transfer(offer, source, target, companions)
        if target and rest["scaler"]:
            claimed = [each.scaler() for each in replicas]
            unclaimed = [each for each in companions.scalers() if each not in claimed]
            # A rank that has taken no step has not shown which scaler goes with the optimizer.
            scalers = [target.scaler()] if target.scaler() else unclaimed
            if len(scalers) > 1:
                problems.append(
                    _problem(offer, "has several GradScalers, and has used none with it")
                )
            for scaler in scalers if len(scalers) == 1 else []:
                scaler.load_state_dict(rest["scaler"])
    problems = sum(objects.allgather_object(problems, name=_NAME), [])
    if problems:
        raise HorovodInternalError(problems[0])


def _problem(offer: _Offer, cause: str) -> str:
    return (
        f"join cannot bring rank {job.rank()} up to date with the optimizer of {offer.place[0]!r}: "
        f"that rank {cause}. Let every rank take a step of it, with the same parameters."
    )


def _counterpart(offer: _Offer, replicas: List[Replica]) -> Optional[Replica]:
    """This rank's replica of the offered one. None if it has no such model."""
    replicas = [each for each in replicas if tuple(each.process_set.ranks) == offer.members]
    found = [each for each in replicas if each.identity.number == offer.number]
    found = found or _unpaired(offer, _in_use(replicas, offer.members))
    if len(found) > 1:
        raise LookupError(_problem(offer, "has several like it, and no step has paired them"))
    if found and _forms(found[0]) != offer.forms:
        raise LookupError(_problem(offer, "has other parameters in it"))
    if found and found[0].optimizer() is None:
        return replica.successor(found[0], replicas) or found[0]
    return found[0] if found else None


def _unpaired(offer: _Offer, replicas: List[Replica]) -> List[Replica]:
    """The candidates, if either side has built its optimizer since their last vote.

    Each has taken no step, or has a number that the source no longer holds.
    """
    alike = [each for each in replicas if _looks(each) == (offer.place[0], offer.forms)]
    free = [each for each in replicas if each.identity.number not in offer.held]
    placed = [each for each in free if each.identity.place == offer.place]
    if placed:  # optimizers with the same first parameter share a place
        return [each for each in placed if each in alike] or placed[-1:]
    found = [each for each in free if each in alike]
    is_new = any(not each.identity.is_agreed for each in found)
    if alike and not is_new and (not found or offer.lookalikes > len(alike)):
        cause = f"has fewer like it than rank {offer.source}, which may have kept an older one"
        raise LookupError(_problem(offer, cause))
    return found


def _transfer(
    offer: _Offer, source: Optional[Replica], target: Optional[Replica], companions: Companions
) -> Dict[str, Any]:
    """Every rank calls it. Only the sender has a source, and only a receiver has a target."""
    own = source or target
    weights: Sequence[Any] = own.parameters() if own else [None] * len(offer.forms)
    optimizer: Any = own and own.optimizer()
    teammates = [x for x in replica.existing() if tuple(x.process_set.ranks) == offer.members]
    shared = {id(p) for each in teammates for p in each.parameters()}  # a model may have several
    buffers = companions.buffers(weights, shared) if own else {}
    schedulers = companions.schedulers(optimizer) if optimizer else {}

    def send(nest: Any, owner: Any) -> Any:
        return state.broadcast_nests([nest], [owner], offer.source, _NAME, global_process_set)[0]

    rest = send(source and _rest(source, buffers, schedulers), weights[0])
    takes_state = target and optimizer and rest["class"] == type(optimizer).__name__
    # One parameter at a time, so that no second copy of the model is needed.
    for parameter, has_changed in zip(weights, offer.changed):
        value, entries = send(
            source
            and (parameter if has_changed else None, optimizer and optimizer.state.get(parameter)),
            parameter,
        )
        if target and has_changed:
            parameter.copy_(value)
        if takes_state:
            state.set_state(optimizer, parameter, entries)
    for key in buffers.keys() & rest["buffers"].keys() if target else ():
        _assign(buffers[key], rest["buffers"][key])
    if takes_state:
        for name in schedulers.keys() & rest["schedulers"].keys():
            schedulers[name].load_state_dict(rest["schedulers"][name])
        state.set_options(optimizer.param_groups, rest["options"])
    return rest


def _rest(source: Replica, buffers: Any, schedulers: Dict[str, Any]) -> Dict[str, Any]:
    """All but the parameters and their entries in the optimizer's state."""
    optimizer, scaler = source.optimizer(), source.scaler()
    return {
        "class": optimizer and type(optimizer).__name__,
        "options": optimizer and state.options_of(optimizer.param_groups),
        "buffers": buffers,
        "schedulers": {name: each.state_dict() for name, each in schedulers.items()},
        "scaler": scaler and scaler.state_dict(),
    }


def _assign(buffer: torch.Tensor, value: torch.Tensor) -> None:
    if buffer.shape == value.shape:
        buffer.copy_(value)
    else:  # such as an observer's, which gets its shape from the first batch
        buffer.data = value.to(buffer.device)
