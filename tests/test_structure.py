"""Each name has one meaning, imports run one way, and torch's private names stay in one file."""

import ast
import graphlib
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import grimp

import dl2c
import dl2c_runtime

FILES = [path for x in (dl2c, dl2c_runtime) for path in Path(x.__file__).parent.rglob("*.py")]
# `aten._softmax` and its like are left out: they name the operations that a recorded model holds.
PRIVATE_PATH = re.compile(r"(torch|nn|fx|forward_ad)(?!\.ops\.aten\.)(\.\w+)*\._[A-Za-z]\w*")
PRIVATE_ATTRIBUTE = re.compile(
    r"_(version|schema|base|modules|parameters|buffers|orig_mod|compiled_call_impl|is_zerotensor"
    r"|forward_cls|(global_)?(forward|backward)(_pre)?_hooks)"
)


@cache
def nodes(path):
    kinds = ast.ClassDef | ast.Import | ast.ImportFrom | ast.Attribute | ast.Constant
    return [x for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, kinds)]


def shared(names_and_paths):
    places = defaultdict(list)
    for name, path in names_and_paths:
        places[name].append(path)
    return {name: paths for name, paths in places.items() if len(paths) > 1}


def is_private_to_torch(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        return any(PRIVATE_PATH.match(package + alias.name) for alias in node.names)
    if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
        is_foreign = ast.unparse(node.value) != "self" and PRIVATE_ATTRIBUTE.fullmatch(node.attr)
        return is_foreign or PRIVATE_PATH.fullmatch(ast.unparse(node))
    return isinstance(node, ast.Constant) and PRIVATE_ATTRIBUTE.fullmatch(str(node.value))


def test_no_two_files_share_a_name():
    assert shared((x.name, x) for x in FILES if x.stem not in ("__init__", "__main__")) == {}


def test_no_two_classes_share_a_name():
    classes = [(x.name, path) for path in FILES for x in nodes(path) if isinstance(x, ast.ClassDef)]
    assert shared(classes) == {}


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph("dl2c", "dl2c_runtime", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(FILES)


def test_only_one_file_uses_the_private_names_of_torch():
    users = [path.name for path in FILES if any(map(is_private_to_torch, nodes(path)))]
    assert users == ["torch_internals.py"]
