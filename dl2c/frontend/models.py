"""Lowers model calls, and the layers and weights that a spec reads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dl2c.diagnostics import Fault
from dl2c.frontend.context import ModelSymbol
from dl2c.frontend.values import Value, as_number, joint_axes, joint_defined, unmasked
from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape
from dl2c.ir.types import ANY, REAL, Type


def call(
    model: ModelSymbol, arguments: Sequence[Value], keywords: tuple[str, ...], dialect: str | None
) -> Value:
    """Lowers a call of a model.

    In the dialect dl2lib, a spec writes out the batch axis of 1 that models take and give.
    """
    if not arguments:
        raise Fault(f"`{model.declaration.name}` needs at least one argument")
    for argument in arguments:
        if argument.node.op is ops.call:
            as_number(argument)
    arguments = [_without_batch_axis(x) for x in arguments] if dialect else arguments
    axes = joint_axes(unmasked(argument, "passed to a model") for argument in arguments)
    if axes and any(argument.dtype is ANY for argument in arguments):
        raise Fault(
            "an `any` input cannot be repeated along a quantifier's axis for this call",
            "call the model once, outside the quantifier's variable, and index its result",
        )
    nodes = [x.node if x.dtype is ANY else x.filled(axes) for x in arguments]
    node = ops.call(
        *(ops.broadcast_to(x, x.shape, batched=True) for x in nodes),
        model=model.declaration.name,
        lead=tuple(axis.size for axis in axes),
        **({"keywords": keywords} if keywords else {}),
    )
    if model.results:
        return Value(node, axes, defined=joint_defined(arguments), call=node)
    shape, kind = model.declaration.type.shape, model.declaration.kind
    if not model.declared:
        shape = _probed(model, "layer", None, node)
        kind = "logits" if shape and shape[-1] != 1 else "real"
    value = Value(
        ops.output(node, layer=None, attention=False, shape=shape, flat=False),
        axes,
        kind=kind,
        defined=joint_defined(arguments),
        call=node,
    )
    return replace(_with_batch_axis(value), call=node) if dialect else value


def result(model: ModelSymbol, name: str, called: Value, dialect: str | None) -> Value:
    """Returns one of the results of a model that declares several."""
    kind, shape = model.results[name]
    place = list(model.results).index(name), len(model.results)
    node = ops.output(
        called.call, layer=name, attention=False, shape=shape, flat=False, place=place, kind=kind
    )
    value = called.computed(node, kind=kind)
    return _with_batch_axis(value) if dialect else value


def _without_batch_axis(x: Value) -> Value:
    if x.shape[:1] != (1,):
        return x
    kept = [axis for axis in range(x.node.rank) if axis != len(x.axes)]
    return x.moved(ops.view(x.node, axes=tuple(kept)))


def _with_batch_axis(x: Value) -> Value:
    return x.moved(ops.restore_axes(x.node, [len(x.axes)]))


def _probed(model: ModelSymbol, what: str, part: str | None, call: Node | None) -> Shape:
    """Asks a query's bindings for the shape of an undeclared result, layer or weight."""
    lead = len(call["lead"]) if call else 0
    arguments = tuple((str(x.dtype), x.shape[lead:]) for x in call.args) if call else ()
    keywords = call.attrs.get("keywords", ()) if call else ()
    try:
        return model.bindings.shape(model.declaration.name, what, part, arguments, keywords)
    except ValueError as error:
        raise Fault(str(error)) from error


@dataclass(frozen=True)
class Inner:
    """A layer or a weight. If no shape is declared for it, the way it is used gives its rank."""

    model: ModelSymbol
    what: str  # layer, weight or attention
    name: str
    result: Value | None  # the call that the layer is read from; None for a weight
    dialect: str | None = None
    by_attribute: bool = False  # written `.name`, which might also mean a field of the result

    def read(self, rank: int | None = None) -> Value:
        """Returns the layer or weight. With no declared shape and no `rank`, it is flattened."""
        owner = self.model.declaration.name
        declared = self.model.parts[self.what].get(self.name)
        if declared is None and self.model.bindings:
            declared = _probed(
                self.model, self.what, self.name, self.result.call if self.result else None
            )
        if declared is None and self.what == "attention":
            raise Fault(
                f"`{owner}` declares no attention `{self.name}`",
                f'give its shape after the model, as in `, attention "{self.name}"[H, T, T]`',
            )
        flat = declared is None and rank is None
        shape = declared if declared is not None else self._unknown_shape(rank)
        if self.result is None:
            key = f"{owner}.{self.name}{sizes.show(shape)}"
            type = Type(REAL, shape)
            return Value(ops.weight(key=key, type=type, model=owner, path=self.name, flat=flat))
        attention = self.what == "attention"
        written = {"by_attribute": True} if self.by_attribute else {}
        node = ops.output(
            self.result.call,
            layer=self.name,
            attention=attention,
            shape=shape,
            flat=flat,
            **written,
        )
        value = self.result.computed(node, kind="logits" if attention else "real")
        return _with_batch_axis(value) if self.dialect else value

    def _unknown_shape(self, rank: int | None) -> Shape:
        # The name goes into format templates, so it must be an identifier.
        stem = re.sub(r"\W", "_", f"{self.model.declaration.name}_{self.name}")
        axes = ["elements"] if rank is None else [f"axis{axis}" for axis in range(rank)]
        return tuple(sizes.symbol(f"{stem}_{axis}") for axis in axes)
