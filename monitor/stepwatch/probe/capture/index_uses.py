"""What the source of a dataset's `__getitem__` does with its index."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from typing import Any, NamedTuple

_ONLY_ITS_TYPE = re.compile(r"is_tensor\(|isinstance\(")


class IndexUses(NamedTuple):
    is_ignored: bool = False
    looked_up_in: frozenset[str] = frozenset()
    """The attributes, such as "files" or "frame.iloc". Empty if the index is used in another way too."""


def index_uses(dataset: Any) -> IndexUses:
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(type(dataset).__getitem__))).body[0]
        own, index = (argument.arg for argument in function.args.args)
    except (OSError, TypeError, SyntaxError, AttributeError, ValueError):
        return IndexUses()
    nodes: list[ast.AST] = []
    uses: list[ast.Name] = []
    for statement in function.body:
        if isinstance(statement, ast.If) and _only_converts(statement, index):
            continue
        nodes += ast.walk(statement)
        uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == index]
        # After `index = self.order[index]` the name means something else.
        if any(isinstance(use.ctx, ast.Store) for use in uses):
            break
    holders = [ast.unparse(node.value) for node in nodes if isinstance(node, ast.Subscript) and _row_of(node) in uses]
    names = (re.sub(r"\.(loc|at|values)$", "", each).removeprefix(f"{own}.") for each in holders)
    is_only_looked_up = len(holders) == sum(isinstance(use.ctx, ast.Load) for use in uses)
    is_ignored = not (_reads(function.body, index) or hasattr(dataset, "__getitems__"))
    return IndexUses(is_ignored, frozenset(names if is_only_looked_up else ()))


def _reads(body: list[ast.stmt], index: str) -> bool:
    """Before it is replaced for good, as by a random one."""
    for statement in body:
        for node in ast.walk(statement):
            is_loaded = isinstance(node, ast.Name) and node.id == index and isinstance(node.ctx, ast.Load)
            if is_loaded or (isinstance(node, ast.AugAssign) and ast.unparse(node.target) == index):
                return True
        if isinstance(statement, ast.Assign) and index in map(ast.unparse, statement.targets):
            break
    return False


def _only_converts(statement: ast.If, index: str) -> bool:
    """As in `if torch.is_tensor(index): index = index.tolist()`."""
    is_one_assignment = len(statement.body) == 1 and ast.unparse(statement.body[0]).startswith(f"{index} = ")
    return is_one_assignment and not statement.orelse and bool(_ONLY_ITS_TYPE.search(ast.unparse(statement.test)))


def _row_of(subscript: ast.Subscript) -> ast.AST:
    return (
        subscript.slice.elts[0] if isinstance(subscript.slice, ast.Tuple) and subscript.slice.elts else subscript.slice
    )
