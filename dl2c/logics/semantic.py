"""The semantic loss, -log P(the formula holds). `lowering/lower_labels.py` builds it."""

from dataclasses import replace

from dl2c.logics.product import s_product
from dl2c.logics.record import Logic


def semantic() -> Logic:
    """Returns the semantic loss's logic.

    It reads the formula whole, so its connectives serve only to rank for `forall top`.
    """
    return replace(s_product(), negation=None, counts=True, expands_linf=False)
