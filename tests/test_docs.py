"""Every block of the manual runs, in order, and every link resolves."""

import re
import shlex
import sys

import lark
import pytest
from click.testing import CliRunner

from dl2c import compiler
from dl2c.cli import app
from helpers import EXAMPLES

ROOT = EXAMPLES.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(path):
    return path.read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", text_of(page), re.S | re.M)


def links(page):
    """Each link within the repository, as a path and an anchor."""
    prose = re.sub(r"```.*?```|`.*?`", "", text_of(page), flags=re.S)
    found = re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "loss", raising=False)
    scope, module = {}, ""
    for language, code in blocks(page):
        if language == "dl2":
            module = compiler.to_python(compiler.Source(code))
            (tmp_path / "spec.dl2").write_text(code, encoding="utf-8")
        elif language == "generated":
            assert code in module
        elif language == "python":
            if named := re.match(r"# (\w+\.py)\n", code):
                (tmp_path / named[1]).write_text(code, encoding="utf-8")
            exec(code, scope)
        elif language == "sh":
            for command in re.findall("^dl2c (.*)", code, re.M):
                done = CliRunner().invoke(app, shlex.split(command))
                assert done.exit_code == 0, done.output


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_of_a_page(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", text_of(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], target


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


def test_the_grammar_of_the_manual_reads_its_specs():
    [(_, grammar)] = blocks(ROOT / "docs" / "grammar.md")
    parser = lark.Lark(grammar, start="spec", lexer="basic")
    for spec in [code for page in PAGES for language, code in blocks(page) if language == "dl2"]:
        parser.parse(spec)
    with pytest.raises(lark.UnexpectedInput):
        parser.parse("constraint c: forall z: z > 0")


def test_the_readme_s_picture_is_drawn_from_its_spec(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import overview

    readme = text_of(PAGES[0])
    assert all(line in readme for line in text_of(EXAMPLES / "overview.dl2").splitlines())
    overview.main(["--steps", "2", "-o", str(tmp_path / "overview.png")])
    assert (tmp_path / "overview.png").read_bytes().startswith(b"\x89PNG")
