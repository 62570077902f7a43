"""Builds runnable plans for parts of a rule, for the features that are compiled on first use."""

import linecache
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch

import dl2c_runtime as rt
from dl2c.backend import RESERVED_NAMES
from dl2c.backend.fusion import PlannedStage
from dl2c.backend.layout import Code, prefixed, render
from dl2c.backend.names import Namer
from dl2c.backend.stage_text import LOCAL_NAMES, Module
from dl2c.backend.wiring import RuleWriter
from dl2c.ir.node import Node
from dl2c.ir.rule import Rule, Spec


class PlanBuilder(RuleWriter):
    """Writes and runs the code of single plans, as the backend would write it into a module."""

    def __init__(self, spec: Spec, rule: Rule, kernels: frozenset[str] = frozenset()) -> None:
        namer = Namer({*RESERVED_NAMES, *LOCAL_NAMES})
        super().__init__(Module(spec.source, namer, RESERVED_NAMES, kernels), spec, rule)
        self._scope: dict[str, Any] = {"torch": torch, "rt": rt}

    def plan(self, name: str, results: Mapping[str, Node], gradient: str = "none") -> rt.Plan:
        """Returns the plan that leaves each result in the env, under its key."""
        return self._built(self._plan(self._planner._steps(PlannedStage(name, results, gradient))))

    def _built(self, record: Code) -> Any:
        """Runs the text of a record, with the tables and functions that it has added."""
        module = self._module
        named = [*module.tables.values(), *module.records.values()]
        lines = [render(prefixed(f"{name} = ", code)) for name, code in named]
        lines += [*chain(*module.functions.values()), render(prefixed("__record__ = ", record))]
        text = "\n\n".join(["from __future__ import annotations", *lines]) + "\n"
        module.functions.clear()
        path = f"<dl2c_plan_{hash(text):x}>.py"
        linecache.cache[path] = (len(text), None, text.splitlines(True), path)  # Triton reads it
        exec(compile(text, path, "exec"), self._scope)
        return self._scope["__record__"]
