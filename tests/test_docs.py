"""Every spec and every Python block in the manual runs."""

import re

import pytest

from dl2c import compiler
from helpers import EXAMPLES

ROOT = EXAMPLES.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for spec in blocks(page, "dl2"):
        (tmp_path / "loss.py").write_text(
            compiler.to_python(compiler.Source(spec)), encoding="utf-8"
        )
    scope = {}
    for code in blocks(page, "python"):
        exec(code, scope)
    for link in re.findall(r"\]\(([\w./]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists()
