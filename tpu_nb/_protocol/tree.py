"""Who passes bulk data on to whom. Each machine serves two others, so all have it in twice the time that one takes.

The hub's orders and the data come by different ways, and must keep their order. So a host heeds one way at a time:
`use_tree` from the hub turns it to its parent, and an empty `piece` from its parent turns it back.
"""

from __future__ import annotations

# These neither wait for data that is on its way, nor depend on it. A verdict must not be held up by a slow push.
AT_ONCE = frozenset({"beat", "usage", "vitals", "follow", "log", "peer_lost", "exit", "link", "drop_tree"})

_FEWEST_MACHINES = 4


def is_worth_it(members: int, per_machine: int) -> bool:
    return members // per_machine >= _FEWEST_MACHINES


def parent_of(member: int, per_machine: int) -> int:
    """A machine's first executor serves its others."""
    machine, place = divmod(member, per_machine)
    return (machine if place else (machine - 1) // 2) * per_machine


def has_children(member: int, members: int, per_machine: int) -> bool:
    machine, place = divmod(member, per_machine)
    has_any = per_machine > 1 or 2 * machine + 1 < members
    return is_worth_it(members, per_machine) and not place and has_any
