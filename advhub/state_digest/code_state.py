"""The state of functions, classes and modules. Installed libraries are identified, not traversed."""

import dis
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType

from advhub.file_digests import compute_file_digest

_HOST_PACKAGES = ("advhub", "advhub_plugins")  # the registry's fingerprints cover their source
_METHOD_TYPES = (FunctionType, staticmethod, classmethod)


@cache
def _get_library_directories() -> tuple[str, ...]:
    directories = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    directories += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(directory + os.sep for directory in directories)


def _is_library_path(path: str) -> bool:
    return path.startswith(("<frozen ", *_get_library_directories()))


def is_library_module(module_name: object) -> bool:
    """Return whether `module_name` names a module of advhub, of Python or of an installed package."""
    if not isinstance(module_name, str) or module_name == "__main__":
        return False
    package_name = module_name.partition(".")[0]
    if package_name in _HOST_PACKAGES:
        return True
    namespace = vars(sys.modules[package_name]) if sys.modules.get(package_name) else {}
    path = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    return _is_library_path(path) if path else package_name in sys.stdlib_module_names


def is_user_function(value: object) -> bool:
    """Return whether `value` is a Python function whose code is not part of a library."""
    return (
        isinstance(value, FunctionType)
        and not _is_library_path(value.__code__.co_filename)
        and not is_library_module(value.__globals__.get("__name__"))
    )


def _digest_source_file(path: object) -> str:
    return compute_file_digest(Path(path)) if isinstance(path, str) and Path(path).is_file() else ""


def identify_library_object(module_name: str, name: str) -> tuple[str, ...]:
    """Return the qualified `name`, and the package version and source digest of module `module_name`."""
    package = sys.modules.get(module_name.partition(".")[0])
    version = vars(package).get("__version__", "") if package else ""
    module = sys.modules.get(module_name)
    source_digest = _digest_source_file(vars(module).get("__file__")) if module else ""
    return (f"{module_name}:{name}", str(version), source_digest)


def describe_code(code: CodeType) -> tuple[object, ...]:
    """Return the instructions, constants and names of `code`, without its file name and line numbers."""
    return (code.co_code, code.co_exceptiontable, code.co_consts, code.co_names, code.co_varnames)


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


def _describe_local_import(module_name: str) -> object:
    """Describe an import inside a function by its source, which is the same before and after it runs."""
    package_name = module_name.partition(".")[0]
    if not package_name or package_name in sys.stdlib_module_names or is_library_module(package_name):
        return ""
    spec = importlib.util.find_spec(package_name)
    if spec is None or _is_library_path(spec.origin or ""):
        return ""
    directories = spec.submodule_search_locations or ()
    paths = [str(path) for directory in directories for path in sorted(Path(directory).rglob("*.py"))]
    return [_digest_source_file(path) for path in paths or [spec.origin or ""]]


def _read_cell(cell: CellType) -> tuple[object, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # the variable is not assigned yet
        return ()


def describe_function(function: FunctionType) -> tuple[object, ...]:
    """Describe what determines a function's behavior.

    Args:
        function: A Python function.

    Returns:
        Its code, defaults, closure and attributes, with the globals, local imports and environment variables
        that its code names. For a library's function, the identity replaces the code and the globals.
    """
    closure = [_read_cell(cell) for cell in function.__closure__ or ()]
    bindings = (closure, function.__defaults__, function.__kwdefaults__)
    if not is_user_function(function):
        module_name = function.__globals__.get("__name__", "")
        return (identify_library_object(module_name, function.__code__.co_qualname), bindings)
    global_values = {}
    imports = []
    environment: dict[str, str | None] = {}
    for code in _iterate_code_objects(function.__code__):
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                global_values[name] = function.__globals__[name]
            elif instruction.opname == "IMPORT_NAME":
                imports.append(_describe_local_import(name))
        if {"environ", "getenv"} & set(code.co_names):
            environment |= {name: os.environ.get(name) for name in code.co_consts if isinstance(name, str)}
    return (function.__code__, bindings, vars(function), global_values, imports, environment)


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def describe_class(class_: type) -> tuple[object, ...]:
    """Describe what determines a class's behavior.

    Args:
        class_: A class.

    Returns:
        Its bases, methods and attributes. For a library's class, only the identity, the numeric attributes
        and the methods that the user has replaced.
    """
    if is_library_module(class_.__module__):
        overrides = {
            name: value
            for name, value in vars(class_).items()
            if type(value) in (float, bool) or is_user_function(getattr(value, "__func__", value))
        }
        return (identify_library_object(class_.__module__, class_.__qualname__), class_.__bases__, overrides)
    members = {
        name: value
        for name, value in vars(class_).items()
        if isinstance(value, _METHOD_TYPES) or not (_is_dunder(name) or name == "_abc_impl")
    }
    return (class_.__qualname__, class_.__bases__, members)


def describe_module(module: ModuleType) -> object:
    """Return the identity of a library's `module`, or the source digest and globals of the user's."""
    if is_library_module(module.__name__):
        return identify_library_object(module.__name__, "")
    global_values = {name: value for name, value in vars(module).items() if not _is_dunder(name)}
    return (_digest_source_file(vars(module).get("__file__")), global_values)
