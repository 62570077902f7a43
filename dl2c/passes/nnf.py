"""Puts a rule in negation normal form, so that later passes meet `not` only in front of atoms."""

from dl2c.ir.node import Node
from dl2c.logics import Logic
from dl2c.lowering.normal_form import negation_normal_form


def nnf(roots: list[Node], logic: Logic) -> list[Node]:
    return negation_normal_form(roots, logic)
