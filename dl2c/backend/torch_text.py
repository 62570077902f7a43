"""Writes a stage as plain PyTorch functions."""

import ast
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from string import Formatter

from dl2c.backend import names
from dl2c.backend.function import Section, with_stores
from dl2c.backend.names import Namer
from dl2c.diagnostics import Source
from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.types import BOOL

_LONGEST_INLINED = 56
_FLOAT32_MAX = 3.4e38
_LARGE = 1024  # elements for each sample
_ATOM = re.compile(r"(?<![.\w])(?<!e[-+])[tg]?\d+(?![.\w])")
_NAME = re.compile(r"(?<![.\w])[A-Za-z_]\w*")


def is_table(node: Node) -> bool:
    """Whether a constant is passed in as a tensor. torch refuses scalars that overflow float32."""
    value = ops.value_of(node)
    return value is not None and (value.ndim > 0 or _FLOAT32_MAX < abs(float(value)) < math.inf)


class _SizeNames(dict[str, str]):
    """Maps sizes to Python names, and defines a name for each new expression of sizes.

    The key of an expression starts with `=`, and has each size's name in angle brackets.
    """

    def __init__(self, size_names: Mapping[str, str], namer: Namer) -> None:
        super().__init__(size_names)
        self._namer = namer
        self.definitions: list[str] = []

    def __missing__(self, key: str) -> str:
        text = re.sub(r"<(\w[\w ]*)>", lambda name: self[name[1]], key[1:])
        self[key] = self._namer.numbered("n")
        self.definitions.append(f"{self[key]} = {ast.unparse(ast.parse(text))}")
        return self[key]


class TorchWriter:
    """Writes the statements of one function."""

    def __init__(
        self,
        source: Source,
        namer: Namer,
        given: Mapping[Node, str],
        size_names: Mapping[str, str],
    ) -> None:
        self._source, self._namer, self._sizes = source, namer, _SizeNames(size_names, namer)
        self._text = dict(given)
        self._line: int | None = None
        self.fields: set[str] = set()  # which of batch, dtype and device the statements use

    def statements(
        self, sections: Sequence[Section], results: Mapping[str, Node], flags: Sequence[str]
    ) -> list[str]:
        """Returns the function's lines, which assign each result to its name.

        The last results are gradients, one for each flag.
        """
        nodes = [node for section in sections for node in section.nodes if node not in self._text]
        templates = {node: _template(node) for node in nodes}
        uses: Counter[Node] = Counter([*results.values()] * 2)
        home = {node: section.wanted for section in sections for node in section.nodes}
        for node, template in templates.items():
            for _, field, _, _ in Formatter().parse(template):
                if field and field.isdigit():
                    arg = node.args[int(field)]
                    uses[arg] += 1 if home[arg] == home[node] and _line(arg) == _line(node) else 2
                elif field:
                    self.fields.add(field)

        gradients = list(results)[len(results) - len(flags) :]
        lines: list[str] = []
        for section, condition, own in with_stores(sections, results, flags):
            block = self._block(section, templates, uses, dict(own))
            others = (node for node in nodes if home[node] != section.wanted)
            kept = {*results.values(), *(arg for node in others for arg in node.args)}
            large = {
                self._text.get(x, "")
                for x in section.nodes
                if x in templates and _is_large(x) and x not in kept
            }
            block = _with_deletions(block, large)
            if not section.wanted:
                lines += block + [f"{name}: Tensor | None = None" for name in gradients]
            elif block:
                lines.append(f"if {condition}:")
                lines += [f"    {line}" for line in block]
        return self._sizes.definitions + lines

    def _block(
        self,
        section: Section,
        templates: Mapping[Node, str],
        uses: Counter[Node],
        results: Mapping[str, Node],
    ) -> list[str]:
        lines: list[str] = []
        targets = {node: name for name, node in results.items()}
        for node in section.nodes:
            if node in self._text or (node.op is ops.const and node not in targets):
                continue
            text = self._expression(node, templates[node])
            if uses[node] <= 1 and not node.name and len(text) <= _LONGEST_INLINED:
                self._text[node] = f"({text})"
                continue
            if _line(node) not in (None, self._line) and not section.wanted:
                self._line = _line(node)
                lines.append(names.source_comment(self._source, node) or "")
            name = targets.get(node) or (node.name and self._namer.fresh(node.name))
            self._text[node] = name or self._namer.numbered("g" if section.wanted else "t")
            lines.append(f"{self._text[node]} = {text}")
        return lines + [
            f"{name} = {self._operand(node)}"
            for name, node in results.items()
            if self._text.get(node) != name
        ]

    def _expression(self, node: Node, template: str) -> str:
        operands = [self._operand(arg) if arg in self._text else "" for arg in node.args]
        values = range(node.op is ops.where, len(node.args))
        for index, arg in reversed(list(enumerate(node.args))):
            if not operands[index]:
                # One operand must stay a tensor, to give the result its dtype.
                others = any(node.args[i] in self._text or i < index for i in values if i != index)
                as_number = index in node.op.inline and arg.dtype is not BOOL and others
                operands[index] = f"({_number(arg)})" if as_number else self._operand(arg)
        return _without_spare_brackets(self._filled(template, operands))

    def _operand(self, node: Node) -> str:
        if node in self._text:
            return self._text[node]
        self.fields |= {"device", "dtype"}
        return self._filled(_template(node), [])

    def _filled(self, template: str, operands: Sequence[str]) -> str:
        return template.format(
            *operands, batch="batch", dtype="dtype", device="device", sizes=self._sizes
        )


def _without_spare_brackets(expression: str) -> str:
    """Removes needless brackets, by parsing the expression and printing it again.

    Temporaries and integers are masked first, so that similar expressions share one parse.
    """
    atoms = iter(_ATOM.findall(expression))
    return re.sub("Δ", lambda _: next(atoms), _unparsed(_ATOM.sub("Δ", expression)))


@lru_cache(maxsize=4096)
def _unparsed(expression: str) -> str:
    return ast.unparse(ast.parse(expression)).replace("'", '"')


def _is_large(node: Node) -> bool:
    count = sizes.count(node.shape)
    return node.batched and (not sizes.is_static(count) or count >= _LARGE)


def _with_deletions(lines: list[str], large: set[str]) -> list[str]:
    """Frees each large value after its last use, which keeps the peak low and the cache warm."""
    result: list[str] = []
    alive = set(large)
    for line in reversed(lines):
        used = [] if line.startswith("#") else _NAME.findall(line.partition(" = ")[2])
        dead = [name for name in dict.fromkeys(used) if name in alive]
        alive.difference_update(dead)
        result += [f"del {', '.join(dead)}", line] if dead else [line]
    return result[::-1]


def _number(node: Node) -> str:
    return names.literal(node["value"].array.item())


def _line(node: Node) -> int | None:
    return node.span and node.span.line


def _template(node: Node) -> str:
    if node.op is ops.const:
        dtype = ops.TORCH_DTYPES[node.dtype]
        return f"torch.full([], {_number(node)}, dtype={dtype}, device={{device}})"
    assert node.op.torch, f"{node} has no torch text"
    return node.op.torch if isinstance(node.op.torch, str) else node.op.torch(node)
