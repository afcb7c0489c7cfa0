"""Finds the names in a formula, and hides any text behind an identifier while a parser runs."""

import ast
import re
from collections.abc import Iterator

NAME_OR_TEXT = re.compile(r"""`([^`]*)`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
"""A name in backticks, which is its first group, or a string."""

BINDERS = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

_AWKWARD = re.compile(rf"{NAME_OR_TEXT.pattern}|(?<![\w.])(?=\w*[^\W\x00-\x7f])[^\W\d]\w*")
_ALIAS = re.compile(r"_quoted_([0-9a-f]*)_")


def alias(text: str) -> str:
    return f"_quoted_{text.encode().hex()}_"


def with_aliases(code: str) -> str:
    """Hide the names in backticks, and those that Python would respell, as it does the µ of µg."""
    return _AWKWARD.sub(lambda match: match[0] if match[0][0] in "'\"" else alias(match[0].strip("`")), code)


def unaliased(text: str) -> str:
    return _ALIAS.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def free_names(node: ast.AST, bound: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """The names that are used as values: neither called nor bound by a lambda or a comprehension."""
    if isinstance(node, ast.Name) and node.id not in bound:
        yield node
    if isinstance(node, BINDERS):
        inner = list(ast.walk(node))
        bound |= {part.arg for part in inner if isinstance(part, ast.arg)}
        bound |= {part.id for part in inner if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.Call) and child is node.func and isinstance(child, ast.Name)):
            yield from free_names(child, bound)
