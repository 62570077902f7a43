"""Spells out `class`, `<->` and probabilities, unless the logic has its own rule for them."""

from dl2c.ir.node import Node
from dl2c.logics import Logic
from dl2c.lowering.normal_form import spelled_out


def desugar(roots: list[Node], logic: Logic) -> list[Node]:
    return spelled_out(roots, logic)
