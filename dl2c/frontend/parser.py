"""Parses the text of a spec, and explains syntax errors in the user's terms."""

import re
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken

from dl2c.diagnostics import Diagnostic, Source, Span, SpecError
from dl2c.frontend import hints
from dl2c.ir.rule import LogicChoice

STATEMENTS = (
    "import",
    "record",
    "model",
    "input",
    "param",
    "const",
    "labels",
    "def",
    "constraint",
    "augment",
    "find",
    "eval",
)
MAX_CHARACTERS = 4_000_000
MAX_BRACKETS = 1_000  # open at once
MAX_SYNTAX_ERRORS = 20

_STATEMENT_START = re.compile(rf"^[^\S\n]*({'|'.join(STATEMENTS)})[^\S\n]+[^\W\d]", re.I | re.M)
_SPELLINGS = {
    "&": "write `and`",
    "|": "write `or`, or `abs(x)` for an absolute value",
    "!": "write `not` or `!=`; for exactly one, write `count(...) = 1`",
    "~": "write `not`",
    "^": "write `**` for a power, or `xor`",
    "=>": "write `->` for an implication, or `>=`",
    "=<": "write `<=`",
    "<>": "write `!=`",
    "//": "a comment starts with `#`; for a whole quotient, write `(a - a % b) / b`",
    ";": "join formulas with `,` or `and`; a statement needs no end mark",
    "“": 'use plain quotes: "',
    "–": "use a plain minus sign: -",
}
_EXPECTED = {
    "RPAR": "`)`",
    "RSQB": "`]`",
    "RBRACE": "`}`",
    "COLON": "`:`",
    "NORM_CLOSE": "`‖`",
    "_WHERE": "`where`",
}


@cache
def _parser() -> Lark:
    grammar = files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", start=["start", "logic"], propagate_positions=True)


def span_of(item: Tree | Token) -> Span:
    place = item if isinstance(item, Token) else item.meta
    assert place.line and place.column and place.end_pos is not None and place.start_pos is not None
    return Span(place.line, place.column, place.end_pos - place.start_pos)


@lru_cache(maxsize=4)  # a command reads a spec more than once
def parse(source: Source) -> list[Tree]:
    """Returns the statements of a spec.

    After a syntax error, parsing resumes at the next statement.
    """
    if len(source.text) > MAX_CHARACTERS:
        message = f"the spec is longer than {MAX_CHARACTERS:,} characters"
        raise SpecError(source, [Diagnostic(message, None, "pass large tables as a `param`")])
    _check_brackets(source)
    text, errors = source.text, list[Diagnostic]()
    while len(errors) < MAX_SYNTAX_ERRORS:
        try:
            tree = _parser().parse(text, start="start")
        except UnexpectedInput as error:
            diagnostic, position = _explain(error, text)
            errors.append(diagnostic)
            line_start = text.rfind("\n", 0, position) + 1
            first = len(text) - len(text.lstrip())
            starts = _STATEMENT_START.finditer(text, line_start)
            resume = next(
                (s.start() for s in starts if s.end(1) > position and s.start() > first), 0
            )
            if not resume or resume < line_start:
                break
            text = "\n" * text.count("\n", 0, resume) + text[resume:]
        else:
            if not errors:
                return tree.children  # type: ignore[return-value]
            break
    raise SpecError(source, errors)


def _check_brackets(source: Source) -> None:
    depth = 0
    for number, line in enumerate(source.lines, 1):
        for found in re.finditer(r"""#.*|"[^"]*"|'[^']*'|([(\[{])|([)\]}])""", line):
            depth += bool(found[1]) - bool(found[2])
            if depth > MAX_BRACKETS:
                message = f"brackets are nested more than {MAX_BRACKETS:,} deep"
                raise SpecError(source, [Diagnostic(message, Span(number, found.start() + 1))])


def parse_logic(text: str) -> LogicChoice:
    """Parses a logic that is given as an option, such as `dl2(xi = 0.5)`."""
    try:
        return logic_choice(_parser().parse(text, start="logic"), in_spec=False)
    except UnexpectedInput:
        raise ValueError(f"{text!r} is not a logic; write a name, as in 'dl2(xi = 0.5)'") from None


def logic_choice(tree: Tree, in_spec: bool = True) -> LogicChoice:
    name, *options = tree.children
    pairs: list[Any] = [option.children for option in options]
    values = [(str(key), number(v) if v.type == "NUMBER" else str(v).lower()) for key, v in pairs]
    return LogicChoice(str(name).lower(), tuple(values), span_of(tree) if in_spec else None)


def number(token: str) -> float:
    return float(token.replace("∞", "inf"))


def unquoted(token: str) -> str:
    """Returns the text of a word or of a string."""
    return str(token[1:-1] if token[0] in "\"'" else token)


def _explain(error: UnexpectedInput, text: str) -> tuple[Diagnostic, int]:
    """Returns the diagnostic for a syntax error, and the offset at which it lies."""
    position = error.pos_in_stream or 0
    token = error.token if isinstance(error, UnexpectedToken) else None
    accepted = set(error.interactive_parser.accepts()) if error.interactive_parser else set()
    expected = _describe(accepted)
    if token is not None and token.type == "$END":
        end = Span(token.end_line or 1, token.end_column or 1)
        return Diagnostic("the spec ends too early", end, expected), len(text)

    # A statement word that stands where a term is missing gets read as that term.
    line_start = text.rfind("\n", 0, position) + 1
    statement = _STATEMENT_START.match(text, line_start)
    if statement and statement.end() - 1 == position and text[:line_start].strip():
        span = Span(error.line, statement.start(1) - line_start + 1, len(statement[1]))
        message = "the statement before this one is not finished"
        return Diagnostic(message, span, "it needs one more term or formula"), statement.start(1)

    found = str(token) if token is not None else text[position]
    nearby = (text[position : position + 2], text[max(0, position - 1) : position + 1], found[0])
    hint = next((_SPELLINGS[spelling] for spelling in nearby if spelling in _SPELLINGS), None)
    if not hint and accepted & {"_CONSTRAINT", "_AND"} and found.isidentifier():
        hint = hints.for_word(found, (*STATEMENTS, "and", "or"))
    shown = f"`{found[:40]}`" if found.isprintable() else f"character U+{ord(found[0]):04X}"
    span = Span(error.line, error.column, len(found))
    return Diagnostic(f"unexpected {shown}", span, hint or expected), position


def _describe(accepted: set[str]) -> str:
    """Returns a hint that says what could have come next, given the parser's terminals."""
    if "NUMBER" in accepted:
        return "expected a term or a formula"
    if "_LIKE" in accepted:
        return (
            "a variable needs a set, as in `i in range(10)`, or a shape, as in `z[3]` or `t[]`; "
            "for several, write `(a, b) in EDGES` or `except {sex, age}`"
        )
    if "FIELD" in accepted:
        return "expected `}` or a field, such as `age: int in [18, 100]` or `sex: {female, male}`"
    if "_CONSTRAINT" in accepted:
        operator = "an operator, or " if "PLUS" in accepted else ""
        return f"expected {operator}a statement: {', '.join(STATEMENTS)}"
    if accepted == {"RBRACE", "COMMA"}:
        return 'expected `,` or `}`; a name that is not one word goes in quotes, as in "Self-emp"'
    if accepted == {"STRING"}:
        return 'write the path of a file in quotes, as in `import "common.dl2"`'
    if accepted == {"_STRENGTH"}:
        return "write `augment name strength 4: ...`"
    if "NAME" in accepted:
        return "expected a name"
    wanted = [text for name, text in _EXPECTED.items() if name in accepted]
    return f"expected {' or '.join(wanted) or ('`->`' if '_IMPLIES' in accepted else '`=`')}"
