"""A digest of the part of svcr that trains and scores, so that a study reuses runs only from the same code."""

import ast
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import svcr
from svcr.files import hash_json

ENTRY_MODULES = "svcr.train.command", "svcr.evaluation.command"


@functools.cache
def hash_svcr_source() -> str:
    return hash_reachable_source(Path(svcr.__file__).parent, ENTRY_MODULES)


def hash_reachable_source(package: Path, entry_modules: Sequence[str]) -> str:
    """Hash the top-level statements of every module in `package` that `entry_modules` import, directly or not.

    Comments, docstrings, order and imports within the package don't count, so moving a file or a definition leaves
    the digest unchanged.
    """
    pending, visited, statements = list(entry_modules), set[str](), set[str]()
    while pending:
        module = pending.pop()
        stem = package.parent.joinpath(*module.split("."))
        path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        if module in visited or not path.is_file():
            continue
        visited.add(module)
        for statement in _DocstringRemover().visit(ast.parse(path.read_bytes())).body:
            imported = [name for name in _list_imports(statement) if name.startswith(f"{package.name}.")]
            pending += imported
            if imported and isinstance(statement, ast.Import | ast.ImportFrom):
                statements.update(ast.unparse(alias) for alias in statement.names if alias.asname)
            else:
                statements.add(ast.unparse(statement))
    return hash_json(sorted(statements))


def _list_imports(statement: ast.stmt) -> Iterator[str]:
    """Yield every dotted name in `statement` that could be an imported module."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node
