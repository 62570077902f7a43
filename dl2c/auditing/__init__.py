"""Measures a model against a spec over a data set."""

from dl2c.auditing.counterexample import Counterexample
from dl2c.auditing.findings import Audit, Findings
from dl2c.auditing.running import audit

__all__ = ["Audit", "Counterexample", "Findings", "audit"]
