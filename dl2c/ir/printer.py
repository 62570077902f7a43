"""Prints a rule as SSA."""

from dataclasses import replace
from typing import Any

from dl2c.ir import ops, sizes
from dl2c.ir.graph import walk
from dl2c.ir.node import Node
from dl2c.ir.rule import AugmentRule, CheckedRule, QueryRule, Rule

_SHOWN_IN_TYPE = {"type", "dtype", "shape", "batched"}


def show(rule: Rule) -> str:
    names: dict[Node, str] = {}
    lines: list[str] = []
    # The verdicts of its parts only repeat the body.
    for node in walk((replace(rule, parts=()) if isinstance(rule, CheckedRule) else rule).roots):
        if node.op is ops.const and node.rank == 0:
            names[node] = str(node["value"].array.item())
        elif node.op in ops.BINDINGS:
            names[node] = node["key"]
        else:
            names[node] = f"%{len(lines)}"
            parts = [names[arg] for arg in node.args] + [
                f"{name}={_attribute(value)}"
                for name, value in node.attrs.items()
                if name not in _SHOWN_IN_TYPE and value is not False and value not in (None, ())
            ]
            lines.append(f"{names[node]} = {node.op.name} {', '.join(parts)} : {node.type}")

    for search in rule.searches if isinstance(rule, CheckedRule) else ():
        lines.append(f"search against {names[search.goal]}")
        lines += [f"  where {names[search.condition]}"] if search.condition else []
        for variable in search.variables:
            parts = [f"{part}={names[node]}" for part, node in variable.domain.items()]
            parts += [f"{name}={value}" for x in variable.limits for name, value in x.settings]
            head = f"{names[variable.node]}{sizes.show(variable.node.shape)}"
            lines.append(f"  {head} {', '.join(parts) or 'unbounded'}")
        lines += [f"  {fixed.name} = {names[fixed.value]}" for fixed in search.definitions]
    if isinstance(rule, AugmentRule) and rule.edits:
        lines += [f"add {names[edit.addend]} to {names[edit.target]}" for edit in rule.edits]
    elif isinstance(rule, CheckedRule) and rule.satisfied:
        lines.append(f"return loss={names[rule.body]}, satisfied={names[rule.satisfied]}")
    else:
        lines.append(f"return {names[rule.body]}")
    kind = "augment" if isinstance(rule, AugmentRule) else "constraint"
    head = "query:" if isinstance(rule, QueryRule) else f"{kind} {rule.name}:"
    return "\n  ".join([head, *lines]) + "\n"


def _attribute(value: Any) -> str:
    return sizes.show(value) if isinstance(value, tuple) else str(value)
