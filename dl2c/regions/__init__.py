"""Recognises the assumptions that say where a searched variable may lie.

A box comes first. Each other kind of region has a file `match_KIND.py` here with a function
`match`, and a file `KIND.py` in the runtime's `regions/`.
"""

from collections.abc import Callable

from dl2c.ir.node import Node
from dl2c.ir.rule import SearchedVariable
from dl2c.regions import (
    match_ball,
    match_ellipsoid,
    match_integers,
    match_levels,
    match_order,
    match_sparse,
    match_total,
    match_union,
)
from dl2c.regions.comparisons import Match

# In the order in which they are matched, and in which the runtime projects on them.
KINDS: list[Callable[[SearchedVariable, Node], Match | None]] = [
    kind.match
    for kind in (
        match_total,
        match_ball,
        match_ellipsoid,
        match_order,
        match_sparse,
        match_levels,
        match_union,
        match_integers,
    )
]
