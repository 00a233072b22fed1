"""The built wheel: its contents, entry point, shell completion and imports."""

import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

from svcr.cli import main

CHECKOUT = Path(__file__).parents[1]
HEAVY_MODULES = {"dask", "h5py", "matplotlib", "numpy", "pandas", "PIL", "torch", "transformers", "ultralytics", "zarr"}


def run_process(*command, **environment):
    """Run `command` with additional environment variables, and assert that it succeeds."""
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A directory outside the checkout, in which the wheel is installed without its dependencies."""
    dist_directory = tmp_path_factory.mktemp("dist")
    site_directory = tmp_path_factory.mktemp("site")
    # Without isolation, the build needs no package index. It makes the wheel from the sdist, so it checks both.
    run_process(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist_directory, CHECKOUT)
    wheels = dist_directory.glob("*.whl")
    run_process(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site_directory, *wheels)
    return site_directory


@pytest.fixture
def installed_command(site_directory):
    """A function that runs the wheel's entry point."""
    return lambda *arguments, **environment: run_process(
        site_directory / "bin/svcr", *arguments, PYTHONPATH=str(site_directory), **environment
    )


def list_package_files(root):
    paths = (root / "svcr").rglob("*")
    return {path.relative_to(root).as_posix() for path in paths if path.is_file() and "__pycache__" not in path.parts}


def test_wheel_contains_every_package_file(site_directory):
    assert list_package_files(site_directory) == list_package_files(CHECKOUT)
    assert list_package_files(site_directory) >= {
        "svcr/__init__.pyi",
        "svcr/py.typed",
        "svcr/report/assets/page.html",
        "svcr/ablation/studies/components.toml",
        "svcr/runs/recipes/plus.toml",
    }


def test_wheel_installs_no_other_top_level_name(site_directory):
    assert {path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"} == {"bin", "svcr"}


def test_entry_point_runs_installed_copy_and_prints_version(site_directory, installed_command):
    (version,) = (distribution.version for distribution in distributions(path=[str(site_directory)]))
    result = installed_command("--version", PYTHONVERBOSE="1")
    assert result.stdout == f"svcr {version}\n"
    assert str(site_directory / "svcr/cli.py") in result.stderr


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_script_is_generated_for_each_shell(installed_command, shell):
    assert f"_SVCR_COMPLETE={shell}_complete" in installed_command(_SVCR_COMPLETE=f"{shell}_source").stdout


@pytest.mark.parametrize(
    ("partial_command", "expected"),
    [("de", "demo"), ("cache ver", "verify"), ("train --set epochs=1 --rec", "--recipe")],
)
def test_bash_completes_commands_and_options(site_directory, partial_command, expected):
    script = f"""
        eval "$(_SVCR_COMPLETE=bash_source svcr)"
        COMP_WORDS=(svcr {partial_command}) COMP_CWORD={len(partial_command.split())}
        _svcr_completion svcr
        echo "${{COMPREPLY[@]}}"
    """
    path = f"{site_directory / 'bin'}{os.pathsep}{os.environ['PATH']}"
    assert run_process("bash", "-c", script, PATH=path, PYTHONPATH=str(site_directory)).stdout.split() == [expected]


@pytest.mark.parametrize("command", ["", *main.commands])
def test_help_imports_no_heavy_library(installed_command, command):
    result = installed_command(*command.split(), "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage: svcr" in result.stdout
    assert "click" in imported
    assert not imported & HEAVY_MODULES


def test_only_export_and_import_require_h5py(tiny_cache):
    script = "import sys; sys.modules['h5py'] = None; import svcr.cli; [getattr(svcr, name) for name in svcr.__all__]"
    for name in ("export", "import"):
        command = [sys.executable, "-c", f"{script}; svcr.cli.main()", "cache", name, "out.h5", "--cache", tiny_cache]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1
        assert "need h5py" in result.stderr and "Python 3.14" in result.stderr and "Traceback" not in result.stderr
    assert not Path("out.h5").exists()
