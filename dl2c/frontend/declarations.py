"""Resolves the names that a spec declares, each on first use, so their order is free."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lark import Token, Tree

from dl2c.diagnostics import Diagnostic, Fault
from dl2c.frontend import categories, expressions, hints
from dl2c.frontend.context import Context, Definition, ModelSymbol, Reported, Statement, Symbol
from dl2c.frontend.formula_terms import formula_as_term
from dl2c.frontend.parser import span_of, unquoted
from dl2c.frontend.readings import Reader
from dl2c.frontend.record_statements import declared_record
from dl2c.frontend.values import Value, as_real, describe, of_node, of_size
from dl2c.ir import ops, sizes
from dl2c.ir.record_types import RecordType
from dl2c.ir.rule import Declaration
from dl2c.ir.sizes import Shape
from dl2c.ir.types import ANY, BOOL, INT, REAL, Type

RULES = ("constraint", "augment", "find", "eval")
_SCORES = {"logits": REAL, "logprob": REAL, "prob": REAL, "multilabel": REAL, "real": REAL}
_KINDS = {
    "model": _SCORES,
    "input": _SCORES | {"int": INT, "bool": BOOL, "any": ANY},
    "param": _SCORES | {"int": INT, "bool": BOOL},
}


class Declarations:
    """The spec's top-level names. `bindings` holds those that a caller binds."""

    def __init__(
        self, statements: Sequence[Tree], diagnostics: list[Diagnostic], reader: Reader
    ) -> None:
        self.diagnostics, self.reader = diagnostics, reader
        self.bindings: dict[str, Declaration] = {}
        self._sites: dict[str, tuple[Token, Tree, int]] = {}
        self._symbols: dict[str, Symbol | None] = {}  # None after a fault
        self._resolving: set[str] = set()
        self.choices = _choices(statements)
        self.constraints: dict[str, Definition] = {}
        for statement in statements:
            if statement.data == "import_":
                message = "only a spec that is read from a file or compiled as text can import"
                diagnostics.append(Diagnostic(message, span_of(statement)))
            elif statement.data == "constraint":
                name, _, body = statement.children
                self.constraints[str(name)] = Definition(str(name), (), body)
            elif statement.data not in RULES:
                self._enter(statement)
        self.sizes = {
            str(name.children[0])
            for statement in statements
            if statement.data in _KINDS
            for shape in statement.find_data("shape")
            for name in shape.children
            if name.data == "name"
        } - set(self._sites)

    def context(self, integer_params: frozenset[str] = frozenset()) -> Context:
        """Returns a fresh context for lowering one statement."""
        return Context(
            Statement(
                self.lookup,
                self.names,
                self.choices,
                self.constraints,
                self.diagnostics,
                self.reader,
                formula_as_term,
                integer_params,
            )
        )

    def names(self) -> set[str]:
        return {*self._sites, *self.sizes}

    def resolve_all(self) -> list[Symbol]:
        """Resolves every name, so that unused declarations get their faults reported too."""
        for name in self._sites:
            self._resolve(name)
        self.bindings = {name: self.bindings[name] for name in self._sites if name in self.bindings}
        return [symbol for symbol in self._symbols.values() if symbol]

    def lookup(self, name: str) -> Symbol | None:
        if name not in self._sites:
            return of_size(sizes.symbol(str(name))) if name in self.sizes else None
        if name in self._resolving:
            raise Fault(f"`{name}` is defined in terms of itself")
        symbol = self._resolve(str(name))
        if symbol is None:
            raise Reported
        return symbol

    def _enter(self, statement: Tree) -> None:
        head: Any = statement.children[0]
        for position, token in enumerate([head] if isinstance(head, Token) else head.children):
            # A label in quotes takes no name away from the spec.
            key = f'"{unquoted(token)}"' if token.type == "STRING" else str(token)
            if key in self._sites:
                file, line = self.reader.source.place(span_of(self._sites[key][0]).line)
                hint = f"it is first declared on line {line}"
                hint += f" of {file}" * bool(self.reader.source.imported)
                message = f"`{token}` is declared twice"
                self.diagnostics.append(Diagnostic(message, span_of(token), hint))
            else:
                self._sites[key] = token, statement, position

    def _resolve(self, name: str) -> Symbol | None:
        if name not in self._symbols:
            token, statement, position = self._sites[name]
            self._resolving.add(name)
            symbol = None
            try:
                if statement.data == "labels":
                    symbol = replace(of_size(position), is_label=True)
                else:
                    symbol = getattr(self, f"_{statement.data}")(token, *statement.children[1:])
            except Fault as fault:
                fault.span = fault.span or span_of(token)
                self.diagnostics.append(fault.diagnostic)
            except Reported:
                pass
            self._resolving.remove(name)
            self._symbols[name] = symbol
        return self._symbols[name]

    def _record(self, name: Token, *fields: Tree) -> RecordType:
        return declared_record(name, fields, self._constant)

    def _model(self, name: Token, type: Tree, *inner: Any) -> ModelSymbol:
        parts: dict[str, dict[str, Shape]] = {"layer": {}, "weight": {}, "attention": {}}
        for part in inner:
            *word, label, shape = part.children
            if word not in ([], ["weight"], ["attention"]):
                hint = (
                    'write `l1[32]`, `"a.3"[32]`, `weight "fc.bias"[10]` or `attention "a"[T, T]`'
                )
                raise Fault("this is not a layer, a weight or an attention", hint, span_of(part))
            parts[str(word[0]) if word else "layer"][unquoted(label)] = self._shape(shape)
        if type.data != "results":
            return ModelSymbol(self._declare(name, "model", type), parts)
        results: dict[str, tuple[str, Shape]] = {}
        for label, own in (result.children for result in type.children):
            if label in results or label in parts["layer"]:
                raise Fault(f"`{name}` declares `{label}` twice", span=span_of(label))
            declaration = self._declare(name, "model", own)
            results[str(label)] = declaration.kind, declaration.type.shape
        whole = replace(declaration, kind="real", type=Type(REAL, (), True))
        self.bindings[str(name)] = whole
        return ModelSymbol(whole, parts, results=results)

    def _input(self, name: Token, type: Tree) -> Value:
        declaration = self._declare(name, "input", type)
        marks = {"record": declaration.record} if declaration.record else {}
        node = ops.input_(key=str(name), type=declaration.type, **marks)
        return Value(node, kind=_kind(declaration), record=declaration.record)

    def _param(self, name: Token, type: Tree | None, default: Tree | None) -> Value:
        value = self._constant(default, "a param's default") if default else None
        untyped = type is None and value is not None and value.dtype is INT
        if type:
            declaration = self._declare(name, "param", type)
        else:
            dtype = BOOL if value and value.dtype is BOOL else REAL
            own = Type(dtype, value.shape if value else ())
            declaration = Declaration(str(name), "param", str(dtype), own, span_of(name))
        if value and default:
            given = as_real(value) if declaration.type.dtype is REAL else value
            if (given.dtype, given.shape) != declaration.type[:2]:
                expected = str(declaration.type).removeprefix("shared ")
                message = f"`{name}` is {expected}, but its default is {describe(value)}"
                raise Fault(message, span=span_of(default))
            declaration = replace(declaration, default=value.node["value"].array.tolist())
        self.bindings[str(name)] = declaration
        node = ops.param(key=str(name), type=declaration.type, untyped=untyped)
        return Value(node, kind=_kind(declaration), weak=True, record=declaration.record)

    def _const(self, name: Token, tree: Tree) -> Value:
        value = self._constant(tree, "a const")
        named = of_node(ops.constant(value.node["value"].array, value.dtype, str(name)))
        return replace(
            named, is_set=value.is_set, is_label=value.is_label, categories=value.categories
        )

    def _definition(self, name: Token, parameters: Tree | None, body: Tree) -> Definition:
        names = tuple(map(str, parameters.children)) if parameters else ()
        if len(set(names)) < len(names):
            raise Fault(f"two parameters of `{name}` have one name")
        return Definition(str(name), names, body)

    def _constant(self, tree: Tree, what: str) -> Value:
        value = expressions.term(self.context(), tree)
        if ops.value_of(value.node) is None:
            raise Fault(
                f"{what} must be worked out from numbers and other constants",
                "name any other term with `def`",
                span_of(tree),
            )
        return value

    def _declare(self, name: Token, role: str, type: Tree) -> Declaration:
        kind, shape = type.children
        kinds = _KINDS[role]
        records = [own for own, site in self._sites.items() if site[1].data == "record"]
        if kind in records:
            return self._declare_row(name, role, type)
        if kind not in kinds:
            raise Fault(
                f"`{kind}` is not a type for {'an' if role == 'input' else 'a'} {role}",
                hints.for_type(str(kind), [*kinds, *records * (role != "model")]),
                span_of(kind),
            )
        if kind == "any" and shape:
            raise Fault("`any` takes no shape", span=span_of(shape))
        own = Type(kinds[str(kind)], self._shape(shape) if shape else (), role != "param")
        self.bindings[str(name)] = Declaration(str(name), role, str(kind), own, span_of(name))
        return self.bindings[str(name)]

    def _declare_row(self, name: Token, role: str, type: Any) -> Declaration:
        record, shape = self.lookup(type.children[0]), type.children[1]
        assert isinstance(record, RecordType)
        if role == "model" or shape:
            raise Fault(
                "a record is one row, of an input, a param or a searched variable",
                f"declare this with a plain shape, such as `real[{record.width}]`",
                span_of(type),
            )
        own = Type(REAL, (record.width,), role != "param")
        declaration = Declaration(str(name), role, "real", own, span_of(name), record=record)
        self.bindings[str(name)] = declaration
        return declaration

    def _shape(self, tree: Tree) -> Shape:
        shape = expressions.shape(self.context(), tree)
        for size, item in zip(shape, tree.children, strict=True):
            if not (sizes.is_static(size) or size.is_Symbol):
                message = "a declared size must be a constant or one name"
                raise Fault(message, "give this size a name of its own", span_of(item))
        return shape


def _choices(statements: Sequence[Any]) -> dict[str, list[Value]]:
    """Returns the values that each label or category may stand for, by its text."""
    choices: dict[str, list[Value]] = {}
    for statement in statements:
        if statement.data == "labels":
            for position, token in enumerate(statement.children[0].children):
                label = replace(of_size(position), is_label=True)
                choices.setdefault(unquoted(token), []).append(label)
        for listed in statement.find_data("categories") if statement.data == "record" else ():
            for name, value in categories.of_field(tuple(map(unquoted, listed.children))).items():
                choices.setdefault(name, []).append(value)
    return choices


def _kind(declaration: Declaration) -> str:
    return declaration.kind if declaration.kind in _SCORES else "real"
