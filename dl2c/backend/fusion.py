"""Cuts a graph at its model calls, so that all that lies between two becomes one stage."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from dl2c.backend import function
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.output_keys import call_text
from dl2c.ir.rule import (
    SLACK,
    SOFTNESS,
    CheckedRule,
    ConstraintRule,
    LayerAddend,
    QueryRule,
    Rule,
    SearchedVariable,
    SearchHeader,
)
from dl2c.ir.types import ANY, BOOL, INT, Type


@dataclass(frozen=True)
class PlannedStage:
    """Values that one fused function computes, each under its key in the env."""

    name: str
    results: Mapping[str, Node]
    # "loss": the first result has a gradient, for each sample, in the same pass as its value.
    # "chain": gradients flow back through every result. "none": nothing needs them.
    gradient: str


Step = PlannedStage | Node  # a node is a model call, a pullback, a weight, a measure or a count


@dataclass(frozen=True)
class SearchPlan:
    """The steps of one search, split into what runs once and what runs at each point."""

    search: SearchHeader
    setup: list[Step]  # runs once: the domains, and all that no variable can change
    margin: list[Step]
    condition: list[Step]
    # For each variable: its domain's keys, and the work of each step if it follows other variables.
    domains: list[tuple[SearchedVariable, dict[str, str], list[Step] | None]]
    ranked: list[Node]  # the outputs of a step whose elements are only compared with each other
    open_key: str | None  # of the flags for the samples that need a search
    is_divisible: bool  # its samples can be searched apart
    reads: dict[str, Type]  # what each step needs from the setup and the bindings


class Planner:
    """Plans one rule. Steps pass values by key, and `keys` says which node each key holds."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.keys: dict[Node, str] = {}
        self.outputs: dict[Node, list[Node]] = {}  # of each call or pullback
        self._taken: set[str] = set()

    def key(self, node: Node, hint: str = "") -> str:
        """Returns the key under which the env holds the node. `hint` names a new key."""
        if node.op in ops.BINDINGS and not hint:
            return node["key"]
        if node not in self.keys:
            stem = hint or self._output_name(node)
            candidates = (f"{stem}#{n}" if n > 1 else stem for n in range(1, len(self._taken) + 2))
            self.keys[node] = next(key for key in candidates if key not in self._taken)
            self._taken.add(self.keys[node])
        return self.keys[node]

    def loss(self, rule: ConstraintRule) -> list[Step]:
        assert rule.satisfied
        results = {"#loss": rule.body, "#satisfied": rule.satisfied}
        return self._steps(PlannedStage("loss", results, "loss"))

    def verdicts(self, rule: ConstraintRule) -> list[Step]:
        """Plans the verdict of each comma-separated rule, from what the loss has computed.

        A constraint with one rule and no antecedent needs no steps for that.
        """
        parts = rule.parts
        is_single = len(parts) == 1 and not parts[0].holds.rank
        if is_single and not any(map(ops.is_given, graph.walk([parts[0].fires]))):
            return []
        holds = _side_by_side([part.holds for part in parts])
        fires = _side_by_side([ops.broadcast_to(part.fires, part.holds.shape) for part in parts])
        if order := rule.part_order:
            holds, fires = (
                ops.take(x, ops.constant(order, INT, "order"), axis=0) for x in (holds, fires)
            )
        stage = PlannedStage("verdicts", {"#holds": holds, "#fires": fires}, "none")
        return self._steps(stage, done=set(graph.walk([rule.body, rule.satisfied or holds])))

    def answer(self, query: QueryRule) -> list[Step]:
        """Plans each conjunct's verdict and shortfall, and the values that a query returns."""
        parts = query.parts
        rows = {
            "#holds": [part.holds for part in parts],
            "#amounts": [part.fires for part in parts],
        }
        results = {key: _side_by_side(row) for key, row in rows.items()}
        results |= {f"#value{i}": node for i, node in enumerate(query.unknowns + query.returned)}
        results = {key: ops.broadcast_to(x, x.shape, batched=True) for key, x in results.items()}
        return self._steps(PlannedStage("answer", results, "none"))

    def edit(self, edit: LayerAddend) -> list[Step]:
        """Plans what an `augment` adds. Its model is already running, so that call is no step."""
        self._note_output(edit.target)
        return self._steps(
            PlannedStage("addend", {"#addend": edit.addend}, "chain"), done={edit.target.args[0]}
        )

    def witnesses(self, rule: CheckedRule) -> list[Step]:
        """Plans the values of the searched variables that equalities fix."""
        fixed = {f"{d.name}*": d.value for search in rule.searches for d in search.definitions}
        return self._steps(PlannedStage("witnesses", fixed, "none")) if fixed else []

    def search(self, search: SearchHeader) -> SearchPlan:
        """Plans a search, and moves all that its variables cannot change into its setup."""
        parts = [node for variable in search.variables for node in variable.domain.values()]
        results = {"#margin": search.goal}
        if isinstance(self.rule, QueryRule) and self.rule.satisfied:
            results["#satisfied"] = self.rule.satisfied
        conditions = [search.condition] if search.condition else []
        roots = [*results.values(), *conditions, *parts]
        own = {variable.node for variable in search.variables}
        flags = {SOFTNESS, SLACK, *(variable.inhabited_key for variable in search.variables)}
        moving = graph.dependents(
            roots, lambda node: node in own or (node.op is ops.local and node["key"] in flags)
        )
        # What needs a size that only a step's model call gives cannot be done before the steps.
        given = [x for x in graph.walk(self.rule.roots) if x.op in (ops.input_, ops.param)]
        given += [x for x in graph.walk(roots) if x.op is ops.output and x not in moving]
        late = {*function.size_names([x for x in moving if x.op is ops.output])}
        if late := late - {*function.size_names(given)}:
            moving = graph.dependents(
                [*roots, *filter(None, [search.open])],
                lambda node: node in moving or not late.isdisjoint(function.size_names([node])),
            )
        moving = _with_differentiated_calls([*roots, *filter(None, [search.open])], moving)
        hints = {
            node: f"%{variable.name}.{part}"
            for variable in search.variables
            for part, node in variable.domain.items()
        }
        # Samples can be left out only if every input can be indexed.
        opaque = any(arg.op is ops.input_ and arg.dtype is ANY for n in moving for arg in n.args)
        search = replace(search, open=None) if opaque or search.open in moving else search
        hints |= {search.open: "%open"} if search.open else {}
        once = {self._local_key(node, hints[node]): node for node in hints if node not in moving}
        hoisted = {
            node: ops.local(key=self._local_key(node, f"%{_described(node)}"), type=node.type)
            for node in _frontier(
                [*results.values(), *conditions, *(x for x in parts if x in moving)], moving
            )
        }
        once |= {local["key"]: node for node, local in hoisted.items()}

        domains = []
        for variable in search.variables:
            keys = {
                part: self._local_key(node, hints[node]) for part, node in variable.domain.items()
            }
            varying = {keys[part]: n for part, n in variable.domain.items() if n in moving}
            varying = dict(
                zip(varying, graph.substitute(list(varying.values()), hoisted), strict=True)
            )
            steps = (
                self._steps(PlannedStage(f"{variable.name}_domain", varying, "none"))
                if varying
                else None
            )
            domains.append((variable, keys, steps))
        # In one rewrite, so that they go on sharing their model calls.
        ranked = [output for output in search.ranked if output in moving]
        stepped = graph.substitute([*results.values(), *conditions, *ranked], hoisted)
        new = iter(stepped)
        results, conditions = {key: next(new) for key in results}, [next(new) for _ in conditions]
        per_step = graph.substitute([root for root in roots if root in moving], hoisted)
        reads = {
            n["key"]: n.type
            for n in graph.walk([*stepped, *per_step])
            if n.op in (ops.input_, ops.local)
        }
        for variable, keys, steps in domains:
            fixed = {
                part: n
                for part, n in variable.domain.items()
                if (steps is not None or part == "start") and n not in moving
            }
            reads |= {keys[part]: node.type for part, node in fixed.items()}
        return SearchPlan(
            search,
            setup=self._steps(PlannedStage("setup", once, "none"), upstream="none"),
            margin=self._steps(PlannedStage("margin", results, "loss")),
            condition=[
                x
                for met in conditions
                for x in self._steps(PlannedStage("condition", {"#margin": met}, "loss"))
            ],
            domains=domains,
            ranked=list(new),
            is_divisible=not opaque,
            open_key=self._local_key(search.open, "%open") if search.open else None,
            reads={key: type for key, type in reads.items() if key not in flags},
        )

    def argument_key(self, node: Node) -> str:
        return self._local_key(node, f"%{node.name or 'argument'}")

    def _local_key(self, node: Node, hint: str) -> str:
        # A param becomes a tensor only on its way through a stage.
        return (
            self.key(node)
            if ops.is_given(node) and node.op is not ops.param
            else self.key(node, hint)
        )

    def _steps(
        self, last: PlannedStage, upstream: str = "chain", done: Container[Node] = ()
    ) -> list[Step]:
        """Returns `last`, after the model calls that it reads and the stages of their arguments.

        `upstream` is the kind of gradient that those stages get. The nodes in `done` have run.
        """
        upstream = "none" if last.gradient == "none" else upstream
        steps: list[Step] = []
        ready: set[Node] = set()
        for node in graph.walk(last.results.values()):
            if node.op in (ops.output, ops.pulled):
                self._note_output(node)
            elif node in done:
                continue
            elif node.op in (ops.stored, ops.measure):
                name = node.name or node.op.name
                steps.append(PlannedStage(name, {self.key(node, f"%{name}"): node.args[0]}, "none"))
                steps += [node] * (node.op is ops.measure)
            elif node.op is ops.weight:
                steps.append(node)
            elif node.op in (ops.call, ops.pullback, ops.counted):
                operands = node.args
                if node.op is ops.pullback:
                    operands = tuple(x for x in node.args[2::2] if not ops.is_ones(x))
                computed = [x for x in operands if not ops.is_given(x) and x not in ready]
                ready.update(computed)
                if computed:
                    results = {self.argument_key(x): x for x in computed}
                    name = "grad" if node.op is ops.pullback else node.attrs.get("model", "count")
                    steps.append(PlannedStage(f"{name}_arguments", results, upstream))
                steps.append(node)
        results = {
            key: node
            for key, node in last.results.items()
            if not (ops.is_given(node) and self.key(node) == key)
        }
        return steps + [replace(last, results=results)] * bool(results)

    def _note_output(self, node: Node) -> None:
        outputs = self.outputs.setdefault(node.args[0], [])
        if node not in outputs:
            outputs.append(node)

    def _output_name(self, node: Node) -> str:
        if node.op is not ops.output:
            return f"%{node.op.name}"
        call = node.args[0]
        arguments = [
            self.key(x).rstrip("*") if ops.is_given(x) else x.name or "..." for x in call.args
        ]
        layer = f".{node['layer']}" if node["layer"] is not None else ""
        return call_text(call, arguments) + layer


def _with_differentiated_calls(roots: Sequence[Node], moving: set[Node]) -> set[Node]:
    """Adds to `moving` each call that a moving pullback reads, since it needs a fresh graph."""
    while calls := {x.args[0] for x in moving if x.op is ops.pullback} - moving:
        moving = graph.dependents(roots, (moving | calls).__contains__)
    return moving


def _described(node: Node) -> str:
    """Returns the node's name in the spec, or else its op and the names that it comes from."""
    if node.name:
        return node.name
    sources = graph.walk([node], lambda x: bool(x.name) or ops.is_given(x))
    names = (
        x.name or x.attrs.get("key") or (x.op is ops.output and x.args[0]["model"]) for x in sources
    )
    listed = list(dict.fromkeys(name.strip("%#*") for name in names if name))[:3]
    kind = "flags" if node.dtype is BOOL else node.op.name
    return "_".join([kind, "from", *listed]) if listed else kind


def _side_by_side(nodes: Sequence[Node]) -> Node:
    return ops.concat(*(ops.to_rank(node, 1) for node in nodes), axis=0)


def _frontier(roots: Sequence[Node], moving: set[Node]) -> list[Node]:
    """Returns the fixed values that moving ones read.

    Views, constants and inputs are free to redo.
    """

    def is_edge(node: Node) -> bool:
        return node not in moving and node.op not in ops.VIEWS

    free = (ops.const, ops.iota, ops.size, ops.input_)
    nodes = graph.walk(roots, is_edge)
    return [node for node in nodes if is_edge(node) and node.op not in free]
