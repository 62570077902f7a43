"""What to suggest for a word that the language lacks. A hint never proposes another meaning.

A name that merely looks like a built-in, as `sinh` looks like `sin`, is usually another function.
"""

import difflib
from collections.abc import Collection

from dl2c.diagnostics import nearest

_FUNCTIONS = {
    "clip": "write `clamp(x, low, high)`",
    "cat": "write `concat(a, b, axis=0)`",
    "concatenate": "write `concat(a, b, axis=0)`",
    "stack": "write a list, as in `[a, b]`",
    "flatten": "write `reshape(x, -1)`",
    "view": "write `reshape(x, [4, -1])`",
    "matmul": "write `a @ b`",
    "pow": "write `a ** b`",
    "square": "write `x ** 2`",
    "ln": "write `log(x)`",
    "log2": "write `log(x) / log(2)`",
    "log10": "write `log(x) / log(10)`",
    "ceil": "write `-floor(-x)`",
    "atan": "write `atan2(x, 1)`",
    "arctan": "write `atan2(x, 1)`",
    "arctan2": "write `atan2(y, x)`",
    "permute": "swap two axes at a time, as in `transpose(x, 0, 1)`",
    "shift": "write `translate(x, right, down)`",
    "argmin": "write `argmax(-x)`",
    "softmin": "write `softmax(-x)`",
    "amax": "write `max(x, axis=0)`",
    "amin": "write `min(x, axis=0)`",
    "maximum": "write `max(a, b)`, with `0.0` for zero",
    "minimum": "write `min(a, b)`, with `0.0` for zero",
    "norm": "write `norm1`, `norm2` or `normInf`",
    "float": "write `real(x)`",
    "len": "name the size in the declaration, as in `real[T]`, and use that name",
    "count_nonzero": "write `count(x != 0)`",
    "torch": "functions take no prefix, as in `relu(x)`",
    "np": "functions take no prefix, as in `abs(x)`",
    "F": "functions take no prefix, as in `softmax(x)`",
}
_WORDS = {
    "implies": "write `->`",
    "then": "write `A -> B`",
    "iff": "write `<->`",
    "nand": "write `not (A and B)`",
    "nor": "write `not (A or B)`",
    "mod": "write `%`",
    "is": "write `=`",
    "for": "write `forall i in range(n): ...`, or reduce a whole tensor, as in `sum(x)`",
    "if": "write `A -> B`, or a guard, as in `forall i in range(n) if A: B`",
}
_TYPES = dict.fromkeys(("float", "float32", "float64", "double"), "real")
_TYPES |= dict.fromkeys(("long", "int32", "int64", "integer"), "int")
_TYPES |= {"boolean": "bool", "logit": "logits", "probs": "prob", "probability": "prob"}


def for_name(name: str, declared: Collection[str], functions: Collection[str]) -> str | None:
    return misspelt(name, functions) or _FUNCTIONS.get(name) or nearest(name, declared)


def for_word(word: str, keywords: Collection[str]) -> str | None:
    return _WORDS.get(word.lower()) or misspelt(word, keywords)


def for_type(name: str, types: Collection[str]) -> str:
    meant = _TYPES.get(name.lower(), name)
    return misspelt(meant, types) or f"choose from {', '.join(types)}"


def for_attribute(name: str, functions: Collection[str]) -> str | None:
    """Returns what to write instead of a method or property of NumPy or PyTorch."""
    if name in functions:
        return f"write `{name}(...)` around the term"
    return {
        **dict.fromkeys(("prob", "probs"), "write `.p`"),
        **dict.fromkeys(("logprob", "log_prob", "log_probs"), "write `.logp`"),
        **dict.fromkeys(("shape", "size"), _FUNCTIONS["len"]),
        "logits": "a model's `logits` are read by default, so write the call alone",
    }.get(name) or _FUNCTIONS.get(name)


def misspelt(word: str, known: Collection[str]) -> str | None:
    """Suggests a known word, but only one that differs by a typing error."""
    plain = word[:80].lower().replace("_", "")
    for other in sorted(known):
        own = other.lower().replace("_", "")
        likeness = difflib.SequenceMatcher(None, plain, own).ratio()
        if sorted(plain) == sorted(own) or (len(own) > 5 and likeness >= 0.9):
            return f"did you mean `{other}`?"
    return None
