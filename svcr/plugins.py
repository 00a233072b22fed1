"""Loading of user plugins, and digests of their source. Only code that a caller passes is executed."""

import ast
import hashlib
import inspect
import sys
import traceback
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from svcr.errors import SvcrError
from svcr.files import hash_json

Plugin = Any  # a Python file's path, a module, a class or an instance
PLUGIN_MODULE_PREFIX = "svcr_plugin:"  # followed by the plugin file's path
LIBRARY_PACKAGES = {"svcr", "torch", "pydantic", "abc", "builtins", "typing"}
_plugin_local_modules: set[str] = set()


def load_plugins(plugins: Plugin | Sequence[Plugin]) -> list[Any]:
    """Return the classes and instances in `plugins`, and the globals of its modules and executed files."""
    plugin_objects: list[Any] = []
    for plugin in plugins if isinstance(plugins, list | tuple) else [plugins]:
        if isinstance(plugin, str | Path):
            plugin = _execute_plugin_file(Path(plugin).expanduser().resolve())
        members = vars(plugin).values() if isinstance(plugin, ModuleType) else [plugin]
        # A module's strings, paths and imported modules must not be loaded as further plugins.
        plugin_objects += [item for item in members if not isinstance(item, str | Path | ModuleType)]
    return plugin_objects


def find_plugin_subclasses[Base](plugin_objects: Iterable[Any], base: type[Base]) -> list[type[Base]]:
    """Return the distinct user-defined subclasses of `base` among `plugin_objects`."""
    classes = (item for item in plugin_objects if isinstance(item, type) and base in item.__mro__)
    return [item for item in dict.fromkeys(classes) if is_user_defined(item)]


def find_plugin_subclass[Base](plugin_objects: Iterable[Any], base: type[Base]) -> type[Base]:
    """Return the most derived user-defined subclass of `base` among `plugin_objects`, or `base` if there is none.

    Raises:
        SvcrError: There is more than one such subclass.
    """
    classes = find_plugin_subclasses(plugin_objects, base)
    leaf_classes = [item for item in classes if not any(item in other.__mro__[1:] for other in classes)]
    if len(leaf_classes) > 1:
        names = " and ".join(item.__name__ for item in leaf_classes)
        raise SvcrError(f"The plugins have several subclasses of {base.__name__}: {names}. Pass only one.")
    return leaf_classes[0] if leaf_classes else base


def is_user_defined(cls: type) -> bool:
    """Return whether `cls` is defined outside `LIBRARY_PACKAGES`."""
    return cls.__module__.partition(".")[0] not in LIBRARY_PACKAGES


def _execute_plugin_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise SvcrError(f"There is no file {path}. Pass a Python file to --plugin.")
    module = ModuleType(f"{PLUGIN_MODULE_PREFIX}{path}")
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # lets the plugin import sibling modules, as a script can
    for name in _plugin_local_modules & sys.modules.keys():  # they may have been edited since the last load
        del sys.modules[name]
    previous_modules = set(sys.modules)
    sys.modules[module.__name__] = module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        traceback_lines = traceback.format_exception(
            type(error), error, error.__traceback__ and error.__traceback__.tb_next
        )
        raise SvcrError(f"The plugin {path} failed:\n{''.join(traceback_lines).rstrip()}") from error
    finally:
        del sys.modules[module.__name__]  # makes cloudpickle send its classes to Dask workers by value
    local_paths = set(map(str, _collect_local_imports(path, set())))
    _plugin_local_modules.update(
        name
        for name in sys.modules.keys() - previous_modules
        if getattr(sys.modules[name], "__file__", "") in local_paths
    )
    classes = [
        item if isinstance(item, type) and is_user_defined(item) else type(item) for item in vars(module).values()
    ]
    if not any(base.__module__.startswith("svcr.") for cls in classes for base in cls.__mro__):
        raise SvcrError(f"{path} defines no subclass of svcr.SVCR, Recipe, Detector or Expert.")
    return module


@cache  # a loaded class keeps its code, even if its file is edited later
def hash_class_source(cls: type) -> str:
    """Return a digest of the files that define `cls` and its user-defined bases, and of their local imports."""
    digests = []
    for base in filter(is_user_defined, cls.__mro__):
        module = sys.modules.get(base.__module__)
        file = Path(getattr(module, "__file__", None) or base.__module__.removeprefix(PLUGIN_MODULE_PREFIX))
        if file.is_file() and _is_source_modified(base, file):
            digests.append(uuid.uuid4().hex)  # no file matches this code, so other processes must not reuse its runs
        elif file.is_file():
            digests += sorted(map(hash_source_file, _collect_local_imports(file, set())))
        else:  # defined in a notebook: the pickle differs in each process, so its runs are not reused
            import cloudpickle

            digests.append(hashlib.sha256(cloudpickle.dumps(base)).hexdigest())
    return hash_json(digests)


def hash_source_file(file: Path) -> str:
    """Return a digest of a Python file that ignores comments and formatting."""
    return hash_json(ast.unparse(ast.parse(file.read_bytes())))


def hash_class_body(cls: type) -> str:
    """Return a digest of the user-defined methods and constants of `cls`, and of the globals that they reference.

    Functions imported from other modules are not included.
    """
    pending = [item for base in filter(is_user_defined, cls.__mro__) for item in vars(base).items()]
    sources: dict[object, str] = {}
    while pending:
        name, value = pending.pop()
        if (function := _unwrap_function(value)) and function not in sources:
            try:
                sources[function] = inspect.getsource(function)
            except OSError:  # defined in an interactive interpreter
                sources[function] = hash_class_source(cls)
            names = sorted({name for code in _list_code_objects(function.__code__) for name in code.co_names})
            referenced_globals = [(name, function.__globals__.get(name)) for name in names]
            pending += [
                (name, item)
                for name, item in referenced_globals
                if getattr(item, "__module__", None) in (None, function.__module__)
            ]
        elif isinstance(value, str | float | int | tuple | list | dict) and not name.startswith("__"):
            sources[name, repr(value)] = f"{name} = {value!r}"
    return hash_json(sorted(sources.values()))


def _unwrap_function(value: object) -> FunctionType | None:
    """Return the function under any decorators or property of `value`, or None if there is none."""
    if not (callable(value) or isinstance(value, property)):
        return None
    function = inspect.unwrap(getattr(value, "fget", value))  # type: ignore[arg-type]
    return function if isinstance(function, FunctionType) else None


def _list_code_objects(code: CodeType) -> list[CodeType]:
    """Return `code` and all code objects nested in it."""
    code_objects = [code]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            code_objects += _list_code_objects(constant)
    return code_objects


def _is_source_modified(cls: type, file: Path) -> bool:
    """Return whether the loaded methods of `cls` differ from those now in `file`."""
    file_code_objects = _list_code_objects(compile(file.read_bytes(), file, "exec"))
    method_code_objects = [function.__code__ for function in filter(None, map(_unwrap_function, vars(cls).values()))]
    return any(code not in file_code_objects for code in method_code_objects if code.co_filename == str(file))


def _collect_local_imports(file: Path, visited: set[Path]) -> set[Path]:
    """Add `file` and its transitive local imports to `visited`, and return `visited`."""
    if file not in visited:
        visited.add(file)
        for imported in _find_local_imports(file):
            _collect_local_imports(imported, visited)
    return visited


def _find_local_imports(file: Path) -> Iterator[Path]:
    """Yield the files that `file` imports directly from its own source tree."""
    root = next(directory for directory in file.parents if not (directory / "__init__.py").exists())
    is_installed = root.name in ("site-packages", "dist-packages")  # its siblings there are third-party packages
    for node in ast.walk(ast.parse(file.read_bytes())):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)
        package = (getattr(node, "module", None) or "").split(".")
        for alias in node.names:
            parts = list(filter(None, [*package, *alias.name.split(".")]))
            if not level and (
                parts[0] in LIBRARY_PACKAGES or (is_installed and not file.is_relative_to(root / parts[0]))
            ):
                continue
            for part_count in range(1, len(parts) + 1):
                path = (file.parents[level - 1] if level else root).joinpath(*parts[:part_count])
                yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))
