"""Names model calls by their text, as `decode`, `project` and a dict of bound outputs do."""

from collections import Counter
from collections.abc import Sequence

from dl2c.diagnostics import Source
from dl2c.ir import graph, ops
from dl2c.ir.node import Node


def output_keys(roots: Sequence[Node], source: Source) -> dict[Node, str]:
    """Returns a key for each `output` node under `roots`, in which equal nodes must be merged.

    The key is the model's name, or the call's text, as in `N(a)`, if the model is called on several
    inputs. One of several results, or a layer, adds its name, as in `A.policy`.
    """
    nodes = graph.walk(roots)
    calls = [node for node in nodes if node.op is ops.call]
    counts, seen = Counter(call["model"] for call in calls), Counter[str]()
    texts = {}
    for call in calls:
        text = call["model"] if counts[call["model"]] == 1 else _as_written(call, source)
        seen[text] += 1  # a definition can make several calls of one text
        texts[call] = text if seen[text] == 1 else f"{text}#{seen[text]}"
    return {
        node: texts[node.args[0]] + ("" if node["layer"] is None else f".{node['layer']}")
        for node in nodes
        if node.op is ops.output
    }


def _as_written(call: Node, source: Source) -> str:
    """Returns the call's text. Inputs go by their own names, even inside a definition."""
    names = [x["key"] if x.op in (ops.input_, ops.param) else None for x in call.args]
    if None in names and call.span:
        line, column, length = call.span
        return source.lines[line - 1][column - 1 : column - 1 + length]
    return call_text(call, [name or "..." for name in names])


def call_text(call: Node, arguments: Sequence[str]) -> str:
    """Writes a call with these texts as its arguments, as in `N(a, mask=m)`."""
    # VNN-LIB lists marks that are no names among the keywords, for arguments that are left out.
    named = [f"{x}=" * x.isidentifier() for x in call.attrs.get("keywords", ())]
    prefixes = [""] * (len(arguments) - len(named)) + named
    listed = ", ".join(a + b for a, b in zip(prefixes, arguments, strict=True))
    return f"{call['model']}({listed})"
