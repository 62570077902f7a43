"""What every rule of a property needs: its rounded bounds, and which conditions are alike."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dl2c.frontend.vnnlib.decimals import Floats, bounds
from dl2c.frontend.vnnlib.declared_tensors import Index, Tensor, by_tensor, element, places_of
from dl2c.frontend.vnnlib.regions import InputRegion, Regions
from dl2c.frontend.vnnlib.scalar_formulas import exact, joined
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.patterns import Patterns, addends


class BoundTable(NamedTuple):
    """The bounds on the elements at `places` of a tensor, with a first axis for a union's boxes."""

    tensor: Tensor
    places: list[int]
    low: Floats
    high: Floats


class PropertyTables:
    def __init__(self, regions: Regions) -> None:
        union = regions.union
        self.outer_bounds = _bound_tables([regions.outer], ())
        self.union_bounds = _bound_tables(union, (len(union),)) if union else []
        has_conditions = any(box.conditions for box in union)
        self.union_conditions = [joined(ops.and_, x.conditions) for x in union if has_conditions]
        outer_conditions = [formula for formula, _, _ in regions.conditions]
        roots = [*regions.fixed.values(), *outer_conditions, *self.union_conditions]
        self.alike = _ScalarPatterns(graph.walk(roots), unordered=(ops.and_, ops.or_, addends))


class _ScalarPatterns(Patterns):
    """Patterns in which all numbers are alike, and so are the elements of one tensor."""

    def _key(self, node: Node) -> Hashable:
        if node.op is element:
            return node.attrs["tensor"]
        return exact if node.op is exact else super()._key(node)


def _bound_tables(regions: Sequence[InputRegion], rows: Index) -> list[BoundTable]:
    tables = []
    for tensor, elements in by_tensor(regions[0].box).items():
        ends = [region.box[x] for region in regions for x in elements]
        low, high = bounds(ends, (*rows, len(elements)))
        tables.append(BoundTable(tensor, places_of(elements), low, high))
    return tables
