"""Looks up the names that a query sees: those of the spec, then those that the caller bound."""

from dataclasses import replace

from lark import Tree

from dl2c.diagnostics import Fault
from dl2c.frontend import bound_names
from dl2c.frontend.builtins import FUNCTIONS, LATER_BUILTINS
from dl2c.frontend.context import Context, ModelSymbol, Statement, Symbol
from dl2c.frontend.declarations import Declarations
from dl2c.frontend.formula_terms import formula_as_term
from dl2c.frontend.values import Value
from dl2c.ir import ops
from dl2c.ir.rule import Declaration
from dl2c.ir.types import ANY


class QueryScope:
    def __init__(
        self,
        declarations: Declarations,
        statements: list[Tree],
        bindings: bound_names.Bindings | None,
        dialect: str | None,
    ) -> None:
        self._declarations, self._bindings, self._dialect = declarations, bindings, dialect
        self._statements = statements
        calls = (call for statement in statements for call in statement.find_data("call"))
        called = {call.children[0].children[0] for call in calls if call.children[0].data == "name"}
        # A binding may be named like a function that the query does not call, such as `count`.
        functions = called.intersection(FUNCTIONS).difference(LATER_BUILTINS)
        self._own_names = {"inf", "range", "None", *functions}
        self._own_names |= declarations.choices.keys() - called
        self._symbols: dict[str, Symbol | None] = {}
        self.declared: dict[str, Declaration] = {}  # as the query sees them

    def context(self, integer_params: frozenset[str]) -> Context:
        bound = sorted(self._bindings.names()) if self._bindings else []
        return Context(
            Statement(
                self._lookup,
                lambda: {*self._declarations.names(), *bound},
                self._declarations.choices,
                self._declarations.constraints,
                self._declarations.diagnostics,
                self._declarations.reader,
                formula_as_term,
                integer_params,
                dialect=self._dialect,
                bound=bound,
            )
        )

    def _lookup(self, name: str) -> Symbol | None:
        if name not in self._symbols:
            symbol = self._declarations.lookup(name)
            self._symbols[name] = (
                self._unbatched(str(name), symbol) if symbol else self._bound(str(name))
            )
        return self._symbols[name]

    def _unbatched(self, name: str, symbol: Symbol) -> Symbol:
        """Removes an input's batch axis, since a query's batch is its restarts, which share it."""
        if isinstance(symbol, ModelSymbol):
            return replace(symbol, bindings=self._bindings)
        if not isinstance(symbol, Value) or symbol.node.op is not ops.input_:
            return symbol
        if symbol.dtype is ANY:
            hint = "leave it undeclared, or bind a model that closes over it"
            raise Fault(f"`{name}` is `any`, which a query cannot repeat for each restart", hint)
        type = symbol.node.type._replace(batched=False)
        self.declared[name] = replace(self._declarations.bindings[name], role="param", type=type)
        return replace(symbol, node=ops.param(key=name, type=type), weak=True)

    def _bound(self, name: str) -> Symbol | None:
        if name in self._own_names:
            return None
        if self._bindings is None:
            raise bound_names.NeedsBindings
        if name not in self._bindings.names():
            return None
        try:
            is_size = self._bindings.kind(name) == ("int", ()) and self._is_size(name)
            symbol, needed = bound_names.declare(self._bindings, name, is_size, self._dialect)
        except ValueError as error:
            raise Fault(str(error)) from error
        self.declared |= {declaration.name: declaration for declaration in needed}
        return symbol

    def _is_size(self, name: str) -> bool:
        """Whether it stands where an integer must be known to compile."""
        return any(
            use.children == [name]
            for statement in self._statements
            for tree in statement.iter_subtrees()
            if tree.data in ("shape", "slice", "finite")
            for use in tree.find_data("name")
        )
