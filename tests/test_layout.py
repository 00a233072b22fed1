"""Imports run one way, as docs/code.md draws them."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [  # each may import only from earlier layers
    ["__init__", "colours", "defaults", "errors", "padding", "process", "progress"],
    ["boxes", "device", "display", "files", "hub"],
    ["cluster", "plugins"],
    ["data", "model", "text"],
    ["guide"],
    ["cache"],
    ["extract", "runs"],
    ["inference"],
    ["train"],
    ["evaluation", "labels"],
    ["ablation", "report"],
    ["demo"],
    ["cli"],
    ["__main__"],
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def list_imports(files):
    """Yield each imported name as the list of its dotted parts."""
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import would escape this check"
            prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
            yield from ([*prefix, *alias.name.split(".")] for alias in node.names)


def list_imported_packages(name):
    files = [*ROOT.glob(f"svcr/{name}/**/*.py"), *ROOT.glob(f"svcr/{name}.py")]
    return {parts[1] for parts in list_imports(files) if parts[0] == "svcr" and len(parts) > 1} & LEVELS.keys()


def test_every_package_and_module_has_a_layer():
    names = {path.relative_to(ROOT / "svcr").parts[0].removesuffix(".py") for path in ROOT.glob("svcr/**/*.py")}
    assert names == LEVELS.keys()


@pytest.mark.parametrize("name", LEVELS)
def test_a_package_imports_only_lower_layers(name):
    assert not {other for other in list_imported_packages(name) - {name} if LEVELS[other] >= LEVELS[name]}


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [("labels.command", "train"), ("evaluation.command", "train"), ("train.command", "extract")],
)
def test_a_command_never_loads_an_unrelated_package(module, forbidden):
    script = f"import sys, svcr.{module}; sys.exit('svcr.{forbidden}' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_tests_import_no_benchmark():
    assert not [parts for parts in list_imports(ROOT.glob("tests/**/*.py")) if parts[0] == "benchmarks"]
