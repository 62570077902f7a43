"""Which elements of its operands an ATen operation needs, to give a window of its result.

As in an einsum, axes have labels. The label of an axis of the result is its number. An axis that
is reduced has a negative label. An operand's axis with no label is always read whole.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

Window: TypeAlias = dict[int, tuple[int, int]]  # start and stop by label; all of any other axis
Labels: TypeAlias = Sequence[int | None]
Read: TypeAlias = Callable[["DeferredTensor", Window], Tensor]

_ELEMENTWISE = {"_to_copy", "alias", "detach", "expand", "floor_divide", "log_sigmoid_forward"}
_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze"}
# How the results for two halves of a reduced axis are joined. Scatters start from a neutral value.
_JOINS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(["sum", "nansum", "scatter_add", "mm", "bmm"], torch.add),
    **dict.fromkeys(["amin", "all", "scatter_reduce"], torch.minimum),
    **dict.fromkeys(["amax", "any"], torch.maximum),
    "logsumexp": torch.logaddexp,
    "linalg_vector_norm": torch.hypot,
}
# Each of these works along its `dim`, and treats the other axes as a batch.
_ALONG_DIM = {*_JOINS, "argmax", "_softmax", "_log_softmax", "cumsum", "sort", "topk", "gather"}
_ALONG_DIM |= {"cat", "select", "slice", "slice_scatter"}


class DeferredTensor:
    """A tensor, or else the operation that gives it, with the labels of each of its operands."""

    def __init__(self, shape: Sequence[int], tensor: Tensor | None = None) -> None:
        self.shape, self.rank, self.tensor = shape, len(shape), tensor
        self.sources: list[tuple[DeferredTensor, Labels]] = []
        self.lengths = dict(enumerate(shape))  # by label
        self.cuttable: set[int | None] = set()  # labels along which a window saves work
        self.join: Callable[[Tensor, Tensor], Tensor] = torch.add
        self.apply: Callable[[list[Tensor], Window], Tensor]

    def span(self, window: Window, label: Any) -> tuple[int, int]:
        return window.get(label, (0, self.lengths[label]))

    def extents(self, window: Window) -> list[int]:
        return [len(range(*self.span(window, axis))) for axis in range(self.rank)]

    def free_axes(self) -> list[int]:
        """Returns the axes along which this value can be computed in parts."""
        return [a for a in range(self.rank) if a in self.cuttable and self.shape[a] > 1]

    def window_on(self, source: "DeferredTensor", labels: Labels, window: Window) -> Window:
        """Returns the window of an operand that this window of the result needs."""
        return {axis: window[x] for axis, x in enumerate(labels) if x is not None and x in window}

    def compute(self, window: Window, read: Read) -> Tensor:
        parts = [read(x, self.window_on(x, labels, window)) for x, labels in self.sources]
        return self.apply(parts, window)

    def reads(
        self, sources: list[tuple["DeferredTensor", Labels]], cuttable: Sequence[int]
    ) -> None:
        """Sets the operands. An axis stays cuttable only if each deferred operand allows it."""
        self.sources, self.cuttable = sources, set(cuttable)
        for source, labels in sources:
            for axis, label in enumerate(labels):
                if label is not None:
                    self.lengths.setdefault(label, source.shape[axis])
                if source.tensor is None and axis not in source.cuttable:
                    self.cuttable.discard(label)


class _Reshaped(DeferredTensor):
    """A reshape, whose axes form groups that hold the same elements before and after.

    Only the first axis of a group can be cut.
    """

    def __init__(self, shape: Sequence[int], source: DeferredTensor) -> None:
        super().__init__(shape)
        ours, theirs = (
            {math.prod(s[:axis]): axis for axis, n in enumerate(s) if n > 1}
            for s in (shape, source.shape)
        )
        starts = [*sorted(ours.keys() & theirs.keys()), math.prod(shape)]
        # For the first axis of each group: the source's, and the elements of one step along each.
        self._groups = {
            ours[a]: (theirs[a], b // a // shape[ours[a]], b // a // source.shape[theirs[a]])
            for a, b in zip(starts, starts[1:], strict=False)  # noqa: RUF007
        }
        labels = {axis: label for label, (axis, _, _) in self._groups.items()}
        self.reads([(source, [labels.get(a) for a in range(source.rank)])], list(self._groups))

    def window_on(self, source: DeferredTensor, labels: Labels, window: Window) -> Window:
        return {
            axis: (window[x][0] * step // other, -(-window[x][1] * step // other))
            for x, (axis, step, other) in self._groups.items()
            if x in window
        }

    def compute(self, window: Window, read: Read) -> Tensor:
        ((source, labels),) = self.sources
        own = self.window_on(source, labels, window)
        lengths, kept = [], []
        for label, (axis, step, other) in self._groups.items():
            (start, stop), (first, last) = self.span(window, label), source.span(own, axis)
            lengths.append((last - first) * other)
            kept.append(slice(start * step - first * other, stop * step - first * other))
        return read(source, own).reshape(lengths)[tuple(kept)].reshape(self.extents(window))


class _Padded(DeferredTensor):
    """A value that is padded at the end of some axes."""

    def __init__(self, shape: Sequence[int], source: DeferredTensor, fill: float) -> None:
        super().__init__(shape)
        self.reads([(source, range(self.rank))], range(self.rank))
        self._fill = fill

    def window_on(self, source: DeferredTensor, labels: Labels, window: Window) -> Window:
        ends = source.shape
        return {a: (min(start, ends[a]), min(stop, ends[a])) for a, (start, stop) in window.items()}

    def compute(self, window: Window, read: Read) -> Tensor:
        ((source, labels),) = self.sources
        part = read(source, self.window_on(source, labels, window))
        missing = [n - has for n, has in zip(self.extents(window), part.shape, strict=True)]
        return torch.constant_pad_nd(part, [w for n in missing[::-1] for w in (0, n)], self._fill)


def described(
    op: Any,
    given: dict[str, Any],
    defaults: Mapping[str, Any],
    result: Tensor,
    index: int,
    device: torch.device,
) -> DeferredTensor:
    """Returns result number `index` of `op`. The tensors among `given` are deferred too."""
    name, shape, every = op.overloadpacket.__name__, result.shape, {**defaults, **given}
    if name in _RESHAPES and result.numel():
        return _Reshaped(shape, given["self"])
    if name == "constant_pad_nd" and not any(given["pad"][::2]):
        return _Padded(shape, given["self"], every["value"])
    if name in ("new_zeros", "new_full"):
        fill = torch.full((), given.get("fill_value", 0), dtype=result.dtype, device=device)
        return DeferredTensor(shape, fill.expand(shape))

    def apply(parts: list[Tensor], window: Window) -> Tensor:
        rest = iter(parts)

        def real(x: Any) -> Any:
            if isinstance(x, list):
                return [real(item) for item in x]
            return next(rest) if isinstance(x, DeferredTensor) else x

        arguments = {key: real(x) for key, x in given.items()}
        arguments |= {"size": value.extents(window)} if name == "expand" else {}
        found = op(**arguments)
        return found[index] if isinstance(found, tuple | list) else found

    flat = [item for x in given.values() for item in (x if isinstance(x, list) else [x])]
    operands = [x for x in flat if isinstance(x, DeferredTensor)]
    is_elementwise = name in _ELEMENTWISE or torch.Tag.pointwise in op.tags
    kind = "elementwise" if is_elementwise else name
    labels = _labels(kind, operands, every, shape) if result.numel() else None
    value = DeferredTensor(shape)
    value.apply, value.join = apply, _JOINS.get(name, torch.add)
    if labels is None:
        value.reads([(x, [None] * x.rank) for x in operands], [])
        return value
    used = {label for own in labels for label in own if label is not None}
    cuttable = (
        range(len(shape)) if is_elementwise else [x for x in used if x >= 0 or name in _JOINS]
    )
    value.reads(list(zip(operands, labels, strict=True)), cuttable)
    return value


def _labels(
    kind: str, operands: list[DeferredTensor], arguments: Mapping[str, Any], shape: Sequence[int]
) -> list[Labels] | None:
    """Returns the labels of each operand, or None if the operation needs its operands whole."""
    rank = len(shape)
    if kind == "elementwise":
        return [
            [None if n == 1 else a + rank - x.rank for a, n in enumerate(x.shape)] for x in operands
        ]
    if kind in ("mm", "bmm"):
        return [[*range(rank - 1), -1], [*range(rank - 2), -1, rank - 1]]
    if kind == "permute":
        return [[[a % rank for a in arguments["dims"]].index(axis) for axis in range(rank)]]
    if kind not in _ALONG_DIM or arguments.get("dim") in (None, []):
        return None
    dim, own_rank = arguments["dim"], operands[0].rank
    dims = [axis % own_rank for axis in (dim if isinstance(dim, list) else [dim])]
    kept = [axis for axis in range(own_rank) if own_rank == rank or axis not in dims]
    whole = [None if axis in dims else kept.index(axis) for axis in range(own_rank)]
    reduced = [-1 - axis if label is None else label for axis, label in enumerate(whole)]
    if kind == "gather":
        return [whole, range(rank)]
    if kind in ("scatter_add", "scatter_reduce"):
        return [whole, reduced, reduced]
    return [reduced if kind in _JOINS else whole] * len(operands)
