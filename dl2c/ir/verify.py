"""Checks that a rule is well formed. A failure is a fault of the compiler, not of the spec."""

from dl2c.ir import ops
from dl2c.ir.graph import walk
from dl2c.ir.rule import AugmentRule, CheckedRule, QueryRule, Rule
from dl2c.ir.types import BOOL, REAL, TRUTH, Type


class InvalidIR(Exception):
    pass


def verify(rule: Rule) -> None:
    """Raises `InvalidIR` for a wrong type, an unbound variable or a body of the wrong kind."""
    nodes = walk(rule.roots)
    searches = rule.searches if isinstance(rule, CheckedRule) else ()
    bound = {variable.node for search in searches for variable in search.variables}
    if isinstance(rule, QueryRule):
        bound.update(x for x in walk(rule.unknowns) if x.op is ops.variable)
    for node in nodes:
        if node.op in (ops.forall, ops.exists):
            bound.update(node.args[1:])
        try:
            inferred = node.op.infer(*node.args, **node.attrs)
        except Exception as error:
            raise InvalidIR(f"{rule.name}: {node} has invalid operands {node.args}") from error
        if inferred != node.type:
            raise InvalidIR(f"{rule.name}: {node} should have type {inferred}")

    keys = {variable["key"] for variable in bound}
    for node in nodes:
        if node.op is ops.variable and node["key"] not in keys:
            raise InvalidIR(f"{rule.name}: nothing binds {node['key']}")
    if isinstance(rule, AugmentRule) and rule.edits:
        if any(edit.addend.type != edit.target.type for edit in rule.edits):
            raise InvalidIR(f"{rule.name}: an addend does not fit its layer")
    elif not isinstance(rule, CheckedRule) or rule.satisfied is None:
        if (rule.body.dtype, rule.body.shape) != (TRUTH, ()):
            raise InvalidIR(f"{rule.name}: the body is {rule.body.type}, not a formula")
    elif (rule.body.type, rule.satisfied.type) != (Type(REAL, (), True), Type(BOOL, (), True)):
        raise InvalidIR(f"{rule.name}: it gives {rule.body.type} and {rule.satisfied.type}")
    elif any(node.dtype is TRUTH for node in nodes):
        raise InvalidIR(f"{rule.name}: a formula survived lowering")
