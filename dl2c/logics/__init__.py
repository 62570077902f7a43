"""Logics: how the truth of a formula becomes a number. Each is one record, listed in `LOGICS`."""

import inspect
from collections.abc import Callable

from dl2c.diagnostics import Fault, nearest
from dl2c.ir.rule import LogicChoice
from dl2c.logics.boolean import BOOLEAN
from dl2c.logics.dl2 import dl2
from dl2c.logics.godel import godel, s_godel
from dl2c.logics.lukasiewicz import distance, lukasiewicz
from dl2c.logics.margin import AIM, MARGIN
from dl2c.logics.product import product, s_product
from dl2c.logics.qll import SIGNED, qll
from dl2c.logics.record import Logic
from dl2c.logics.semantic import semantic

__all__ = [
    "AIM",
    "BOOLEAN",
    "DEFAULT",
    "LOGICS",
    "MARGIN",
    "SIGNED",
    "Logic",
    "distance",
    "dl2",
    "resolve",
]

LOGICS: dict[str, Callable[..., Logic]] = {
    build.__name__: build
    for build in (dl2, product, s_product, godel, s_godel, lukasiewicz, qll, semantic)
}
DEFAULT = LogicChoice("dl2")


def resolve(choice: LogicChoice) -> Logic:
    """Builds the chosen logic.

    A logic's options are the parameters of its function, less a trailing underscore.
    """
    if choice.name not in LOGICS:
        hint = nearest(choice.name, LOGICS) or f"choose from {', '.join(LOGICS)}"
        raise Fault(f"unknown logic `{choice.name}`", hint, choice.span)
    build = LOGICS[choice.name]
    parameters = {name.rstrip("_"): name for name in inspect.signature(build).parameters}
    for option, _ in choice.options:
        if option not in parameters:
            hint = f"its options are {', '.join(parameters)}" if parameters else "it has none"
            raise Fault(f"logic `{choice.name}` has no option `{option}`", hint, choice.span)
    try:
        return build(**{parameters[option]: value for option, value in choice.options})
    except Fault as fault:
        fault.span = choice.span
        raise
