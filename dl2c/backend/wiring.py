"""Writes the record that tells the runtime how to bind, search and evaluate one rule."""

from collections import defaultdict
from dataclasses import replace

from dl2c.backend import function, keywords
from dl2c.backend.fusion import PlannedStage, Planner, SearchPlan, Step
from dl2c.backend.layout import Code, call, items
from dl2c.backend.names import Namer
from dl2c.backend.stage_text import Chapter, Module, StageWriter, of_sizes
from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.record_types import FieldType, RecordType
from dl2c.ir.rule import (
    AugmentRule,
    ConstraintRule,
    Declaration,
    QueryRule,
    Rule,
    SearchedVariable,
    Spec,
)
from dl2c.ir.sizes import Shape


class RuleWriter:
    """Writes the stages of one rule into a module, and the record that runs them."""

    def __init__(self, module: Module, spec: Spec, rule: Rule) -> None:
        self._module, self._rule = module, rule
        self._planner = Planner(rule)
        declared = rule.declared if isinstance(rule, QueryRule) else ()
        self._declarations = {**spec.declarations, **{own.name: own for own in declared}}
        self._nodes = graph.walk(rule.roots)
        self._readers: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for arg in node.args:
                self._readers[arg].append(node)

    def record(self, backend: str) -> Code:
        """Returns the code of the rule's exported object."""
        if isinstance(self._rule, QueryRule):
            return self._query(self._rule, backend)
        if isinstance(self._rule, AugmentRule):
            return self._augmentation(self._rule, backend)
        assert isinstance(self._rule, ConstraintRule)
        return self._constraint(self._rule, backend)

    def _constraint(self, rule: ConstraintRule, backend: str) -> Code:
        planner, texts = self._planner, [text for part in rule.parts for text in part.texts]
        loss, witnesses, verdicts = (
            planner.loss(rule),
            planner.witnesses(rule),
            planner.verdicts(rule),
        )
        searches = [planner.search(search) for search in rule.searches if search.variables]
        definitions = [d.name for search in rule.searches for d in search.definitions]
        return call(
            "rt.Constraint",
            items(rule.name),
            keywords=self._keywords(),
            signature=self._signature(),
            loss=self._plan(loss),
            rules=items([texts[index] for index in rule.part_order] or texts),
            verdicts=self._plan(verdicts) if verdicts else None,
            searches=items([self._search(plan) for plan in searches], raw=True) or None,
            defined=items(definitions) or None,
            witnesses=self._plan(witnesses) if witnesses else None,
            backend=items(backend),
            origin="__origin__",
        )

    def _query(self, query: QueryRule, backend: str) -> Code:
        (search,), answer = query.searches, self._planner.answer(query)
        plan = self._planner.search(search) if search.variables else None
        return call(
            "rt.Query",
            signature=self._signature(),
            variables=items(list(query.names)),
            search=self._search(plan) if plan else None,
            answer=self._plan(answer),
            conjuncts=items([text for part in query.parts for text in part.texts]),
            returned=str(len(query.returned)),
            origin="__origin__",
            backend=items(backend),
        )

    def _augmentation(self, rule: AugmentRule, backend: str) -> Code:
        planner, host = self._planner, rule.edits[0].target.args[0]
        plans = [planner.edit(edit) for edit in rule.edits]
        edits = [
            call(
                "rt.Edit",
                items(planner.key(edit.target)),
                items(
                    [
                        planner.key(x)
                        for x in graph.walk([edit.addend])
                        if x in planner.outputs[host]
                    ]
                ),
                self._plan(plan),
            )
            for edit, plan in zip(rule.edits, plans, strict=True)
        ]
        return call(
            "rt.Augmentation",
            items(self._rule.name),
            signature=self._signature(),
            host=self._step(host),
            edits=items(edits, raw=True),
            origin="__origin__",
            backend=items(backend),
        )

    def _signature(self) -> Code:
        used, rule = self._used_declarations(), self._rule
        least = [(str(size), n) for size, n in rule.least_sizes if size.is_Symbol]
        columns = [(n, d.kind) for n, d in self._declarations.items() if d.role == "input"]
        indices = [(use.name, *_shape([use.length]), *use[2:]) for use in rule.index_inputs]
        return call(
            "rt.Signature",
            items([self._binding(self._as_used(own)) for own in used], raw=True),
            unused=items([n for n, d in self._declarations.items() if d not in used]) or None,
            columns=items(columns) or None,
            least_sizes=items(least) or None,
            indices=items(indices) or None,
        )

    def _keywords(self) -> str:
        used = self._used_declarations()
        listed = [
            keywords.for_binding(
                own,
                is_spared=own.role == "input" and bool(self._passed_to(own.name)),
                takes_output=own.role == "model" and self._takes_outputs(own.name),
            )
            for own in map(self._as_used, used)
        ]
        listed += [keywords.Keyword(n) for n, own in self._declarations.items() if own not in used]
        name = self._module.namer.fresh(f"{self._rule.name}_keywords")
        self._module.functions[Chapter.CALLS].append(keywords.stub(name, listed))
        return name

    def _as_used(self, declaration: Declaration) -> Declaration:
        """Makes a param with no declared type an integer, in a rule that uses it as one."""
        if declaration.name not in self._rule.integer_params:
            return declaration
        return replace(declaration, kind="int", default=_integers(declaration.default))

    def _used_declarations(self) -> list[Declaration]:
        """Returns the declarations that the rule reads, or needs for one of its sizes."""
        declarations = self._declarations.values()
        names = {node.attrs.get("model") or node.attrs.get("key") for node in self._nodes}
        outputs = [node["shape"] for node in self._nodes if node.op is ops.output]
        known = sizes.names(size for shape in outputs for size in shape)
        known |= sizes.names(
            n for d in declarations if d.name in names and d.role != "model" for n in d.type.shape
        )
        # A size that nothing in use carries comes from the first declaration that has it.
        needed = set(function.size_names(self._nodes)) - known
        for declaration in declarations:
            carried = sizes.names(declaration.type.shape) & needed
            if carried and declaration.role != "model":
                names.add(declaration.name)
                needed -= carried
        return [declaration for declaration in declarations if declaration.name in names]

    def _binding(self, declaration: Declaration) -> Code:
        name, kind, default = declaration.name, declaration.kind, declaration.default
        if declaration.role == "model":
            is_called_once = self._is_called_once(name)
            outputs = [x for x in self._nodes if is_called_once and "place" in x.attrs]
            results = {(x["layer"], *x["place"]) for x in outputs if x.args[0]["model"] == name}
            return call(
                "rt.Model",
                items(name),
                items(kind),
                called_once="True" if is_called_once else None,
                results=items(sorted(results)) or None,
                calls=items(self._bindable_calls(name)) or None,
            )
        shape = [items(_shape(declaration.type.shape))] if declaration.type.shape else []
        return call(
            f"rt.{declaration.role.title()}",
            items(name),
            items(kind),
            *shape,
            passed_to=items(self._passed_to(name)) or None,
            default=None if default is None else items(default),
            record=self._record(declaration.record),
        )

    def _record(self, record: RecordType | None) -> str | None:
        """Returns the name that the module gives to the description of a record."""
        if record is None:
            return None
        described = self._module.records
        if record not in described:
            fields = items([_field(field) for field in record.fields], raw=True)
            code = call("rt.Record", items(record.name), fields)
            described[record] = self._module.namer.fresh(f"{record.name}_record".upper()), code
        return described[record][0]

    def _takes_outputs(self, model: str) -> bool:
        """Whether a caller may bind the model's outputs in its place."""
        return self._is_called_once(model) or bool(self._bindable_calls(model))

    def _is_called_once(self, model: str) -> bool:
        return len(self._calls_for_results(model)) == 1

    def _bindable_calls(self, model: str) -> list[str]:
        """Returns the keys of the model's calls, if there are several and all take only inputs."""
        calls = self._calls_for_results(model)
        outputs = [x for own in calls for x in dict.fromkeys(self._readers[own])]
        take_inputs = all(x.op is ops.input_ for own in calls for x in own.args)
        if len(calls) < 2 or not take_inputs or any(x["layer"] is not None for x in outputs):
            return []
        return [self._planner.key(x) for x in outputs]

    def _calls_for_results(self, model: str) -> list[Node]:
        """Returns the model's calls, if the rule reads only their results and has no search."""
        uses = [node for node in self._nodes if node.attrs.get("model") == model]
        is_plain = isinstance(self._rule, ConstraintRule) and not self._rule.searches
        are_calls = is_plain and all(x.op is ops.call and not x["lead"] for x in uses)
        readers = (x for use in uses for x in self._readers[use])
        return uses if are_calls and all(map(ops.is_result, readers)) else []

    def _passed_to(self, name: str) -> list[str]:
        """Returns the models that an input goes to, if their outputs could make it needless."""
        leaves = [x for x in self._nodes if x.op is ops.input_ and x["key"] == name]
        models = {reader.attrs.get("model", "") for x in leaves for reader in self._readers[x]}
        is_read = "" in models or not set(leaves).isdisjoint(self._rule.roots)
        return [] if is_read or not all(map(self._takes_outputs, models)) else sorted(models)

    def _plan(self, steps: list[Step]) -> Code:
        return call("rt.Plan", *map(self._step, steps))

    def _step(self, step: Step) -> Code:
        if isinstance(step, PlannedStage):
            name = f"{self._rule.name}_{step.name}"
            # A query's search is too short to pay for a kernel.
            wants_kernel = not isinstance(self._rule, QueryRule)
            if step.name == "verdicts":  # several must round as the loss does, to agree with it
                wants_kernel &= step.results["#holds"].shape != (1,)
            return StageWriter(self._module, name, step, self._planner.key).record(wants_kernel)
        if step.op is ops.measure:
            return call("rt.Measure", items(self._planner.key(step)), items(step["name"]))
        if step.op is ops.counted:
            keys = [
                self._planner.key(x) if x.op is ops.param else self._planner.argument_key(x)
                for x in step.args
            ]
            key = self._planner.key(step)
            return call("rt.Count", items(self._rule.name), items(keys), items(key), "__origin__")
        if step.op is ops.weight:
            return call(
                "rt.Weight", items(step["model"]), self._output(step, step["path"], step.shape)
            )
        if step.op is ops.pullback:
            return self._pullback(step)
        outputs, places = self._planner.outputs[step], self._differentiated_places(step)
        return call(
            "rt.TapedCall" if places else "rt.Call",
            items(step["model"]),
            items([self._planner.argument_key(x) for x in step.args]),
            items([self._output(x, x["layer"], x["shape"]) for x in outputs], raw=True),
            lead=str(len(step["lead"])) if step["lead"] else None,
            keywords=items(list(step.attrs.get("keywords", ()))) or None,
            tape=items(self._planner.key(step)) if places else None,
            places=items(places) or None,
        )

    def _pullback(self, step: Node) -> Code:
        planner, (taped, *pairs) = self._planner, step.args
        seeds = [
            (planner.key(result), None if ops.is_ones(seed) else planner.argument_key(seed))
            for result, seed in zip(pairs[::2], pairs[1::2], strict=True)
        ]

        def source(owner: Node, place: int) -> tuple[str, int]:
            return planner.key(owner), place if owner.op is ops.call else place // 2 - 1

        gradients = [
            (planner.key(x), *source(x.args[1], x["place"])) for x in planner.outputs[step]
        ]
        is_nested = any(x.op is ops.pullback and x.args[1].args[0] is step for x in planner.outputs)
        return call(
            "rt.Pullback",
            *(items(x) for x in (taped["model"], planner.key(taped), planner.key(step))),
            seeds=items(seeds),
            gradients=items(gradients),
            places=items([source(step, x)[1] for x in self._differentiated_places(step)]) or None,
            is_first="True" if pairs[0].op is ops.output else None,
            is_nested="True" if is_nested else None,
        )

    def _differentiated_places(self, step: Node) -> list[int]:
        """Returns the places of the operands of a call or a pullback that have gradients taken."""
        results = (x for own in self._planner.outputs.values() for x in own)
        return sorted({x["place"] for x in results if x.op is ops.pulled and x.args[1] is step})

    def _output(self, node: Node, layer: str | None, shape: Shape) -> Code:
        return call(
            "rt.Output",
            items(self._planner.key(node)),
            items(_shape(shape)),
            layer=None if layer is None else items(layer),
            attention="True" if node.attrs.get("attention") else None,
            flat="True" if node["flat"] else None,
            normalised="True" if self._is_normalised(node) else None,
            kind=items(kind) if (kind := self._kind(node)) != "real" else None,
            place=items(node["place"]) if "place" in node.attrs else None,
            by_attribute="True" if "by_attribute" in node.attrs else None,
        )

    def _is_normalised(self, output: Node) -> bool:
        """Whether the rule takes a softmax of logits that a model returns."""
        return self._kind(output) == "logits" and any(
            node.op in (ops.softmax, ops.log_softmax)
            and ops.is_result(source := graph.walk(node.args, lambda x: x.op not in ops.VIEWS)[0])
            and source["layer"] == output["layer"]
            and source.args[0]["model"] == output.args[0]["model"]
            for node in self._nodes
        )

    def _kind(self, output: Node) -> str:
        if not ops.is_result(output):
            return "real"
        return output.attrs.get("kind") or self._declarations[output.args[0]["model"]].kind

    def _search(self, plan: SearchPlan) -> Code:
        variables = []
        for variable, keys, steps in plan.domains:
            shape = variable.node.shape
            namer = Namer(self._module.reserved)
            names = {name: namer.fresh(name) for name in sorted(sizes.names(shape))}
            variables.append(
                call(
                    "rt.Variable",
                    items(variable.name),
                    of_sizes(shape, names),
                    sizes=items(list(names)) or None,
                    kind=None if variable.kind == "real" else items(variable.kind),
                    **{
                        part: items(keys[part])
                        for part in ("lower", "upper", "start")
                        if part in keys
                    },
                    within=items(_limits(variable, keys), raw=True) or None,
                    anchor=_anchor(variable, plan.search.condition),
                    update=None if steps is None else self._plan(steps),
                    passed_to=items(variable.destinations(self._nodes)) or None,
                    record=self._record(variable.node.attrs.get("record")),
                )
            )
        return call(
            "rt.Search",
            items(variables, raw=True),
            setup=self._plan(plan.setup),
            margin=self._plan(plan.margin),
            condition=self._plan(plan.condition) if plan.condition else None,
            reads=items(list(plan.reads)),
            shared=items([key for key, type in plan.reads.items() if not type.batched]) or None,
            ranked=items([self._planner.key(x) for x in plan.ranked]) or None,
            open=plan.open_key and items(plan.open_key),
            is_divisible=None if plan.is_divisible else "False",
        )


def _field(field: FieldType) -> Code:
    blank = FieldType(field.name, field.kind, field.start)
    given = {name: x for name, x in vars(field).items() if x != getattr(blank, name)}
    return call(
        "rt.Field",
        *map(items, (field.name, field.kind, field.start)),
        **{name: items(list(x) if isinstance(x, tuple) else x) for name, x in given.items()},
    )


def _limits(variable: SearchedVariable, keys: dict[str, str]) -> list[Code]:
    return [
        call(
            "rt.Within",
            items(limit.kind),
            call("dict", **{x: items(keys[variable.part_name(place, x)]) for x in limit.names}),
            settings=call("dict", **{k: str(x) for k, x in limit.settings})
            if limit.settings
            else None,
        )
        for place, limit in enumerate(variable.limits)
    ]


def _anchor(variable: SearchedVariable, condition: Node | None) -> Code | None:
    """Returns the key of the input that the variable stays near, if there is just one.

    That is an input of the variable's type, which its region or its condition reads.
    """
    differences = [x for x in graph.walk(filter(None, [condition])) if x.op is ops.sub]
    origins = [
        arg for x in differences if variable.node in x.args for arg in x.args if not arg.args
    ]
    nodes = graph.walk([*variable.domain.values(), *origins])
    alike = [x for x in nodes if x.op is ops.input_ and x.type == variable.node.type]
    return items(alike[0]["key"]) if len(alike) == 1 else None


def _shape(shape: Shape | list[sizes.Size]) -> list[int | str]:
    return [size if sizes.is_static(size) else str(size) for size in shape]


def _integers(value: object) -> object:
    return [_integers(item) for item in value] if isinstance(value, list) else int(value)  # type: ignore[call-overload]
