"""Imports the code that `FILE.py:FUNCTION` names, and records the files on which it depends."""

import ast
import importlib.util
import os
import pkgutil
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from advhub.errors import InputError, make_unknown_name_error
from advhub.file_digests import compute_file_digest
from advhub.local_paths import require_existing_path

_HOST_PACKAGES = ("advhub", "advhub_plugins", "__main__")
_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/")
# Native code opens such files without an audit event, and a function may open them after loading.
_WEIGHTS_SUFFIXES = (
    *(".bin", ".ckpt", ".h5", ".hdf5", ".joblib", ".keras", ".npy", ".npz"),
    *(".onnx", ".pickle", ".pkl", ".pt", ".pth", ".safetensors", ".tflite"),
)
_IMPORT_TIME = time.time()

# For each imported helper's source file: the digests of that file, and of the files that its import read.
_digests_at_import: dict[Path, dict[Path, str]] = {}
# The source files of the helpers of each model that has been loaded.
_helper_groups: set[frozenset[Path]] = set()
_active_recorders: list["DependencyRecorder"] = []


class _UncachedSourceLoader(SourceFileLoader):
    """Ignores cached bytecode, whose validation misses an edit of the same size in the same second."""

    def get_code(self, fullname: str) -> CodeType:
        path = Path(self.path)
        _digests_at_import[path] = _compute_digests([path])
        return compile(path.read_bytes(), self.path, "exec", dont_inherit=True)


class DependencyRecorder:
    """Collects a model's source and data files. While active, it is also the finder of helper modules.

    Attributes:
        helper_paths: The source file of each module that the model's code may import, by module name.
        paths: The other files.
    """

    def __init__(self) -> None:
        self.helper_paths: dict[str, Path] = {}
        self.paths: set[Path] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the spec of the helper module `name`, or `None` for any other module."""
        if name not in self.helper_paths:
            return None
        location = str(self.helper_paths[name])
        loader = _UncachedSourceLoader(name, location)
        return importlib.util.spec_from_file_location(name, location, loader=loader)

    def list_digests(self) -> list[str]:
        """Return the digests of the current contents of all recorded files, regardless of their location."""
        paths = {*self.paths, *self.helper_paths.values()}
        for helper_path in self.helper_paths.values():
            paths.update(_digests_at_import.get(helper_path, ()))
        return sorted(f"{path.name} {digest}" for path, digest in _compute_digests(paths).items())


@contextmanager
def record_dependencies() -> Iterator[DependencyRecorder]:
    """Record the files on which the model that is loaded inside this block depends.

    Yields:
        The recorder. Nested blocks share the outermost one.
    """
    if _active_recorders:
        yield _active_recorders[0]
        return
    recorder = DependencyRecorder()
    _active_recorders.append(recorder)
    sys.meta_path.insert(0, recorder)
    try:
        yield recorder
    finally:
        sys.meta_path.remove(recorder)
        _active_recorders.remove(recorder)


def import_object(name: str) -> Any:
    """Import an object from the user's code as it is on disk. A file may import the modules beside it.

    Helper modules are imported again if their source, or a file that they read on import, has changed.

    Args:
        name: `FILE.py:NAME` or `MODULE:NAME`.

    Returns:
        The object.

    Raises:
        InputError: `name` has neither form, or the file or its attribute does not exist.
    """
    location, _, attribute = name.rpartition(":")
    if not (location and attribute):
        raise InputError(f"Write {name!r} as FILE.py:FUNCTION or MODULE:FUNCTION.")
    _install_audit_hook()
    with record_dependencies() as recorder:
        if not location.lower().endswith(".py"):
            _find_helpers([location], None, recorder)
            _evict_stale_helpers(recorder.helper_paths)
            return pkgutil.resolve_name(name)
        path = require_existing_path(location).absolute()
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for imports after loading
        recorder.paths.add(path)
        _find_helpers(_scan_source(path, "", recorder), path.parent, recorder)
        _evict_stale_helpers(recorder.helper_paths)
        module_name = f"advhub_user_{path.stem}_{compute_file_digest(path)[:8]}"
        loader = _UncachedSourceLoader(module_name, str(path))
        spec: Any = importlib.util.spec_from_file_location(module_name, path, loader=loader)
        module = importlib.util.module_from_spec(spec)
        sys.modules[module_name] = module
        loader.exec_module(module)
    if not hasattr(module, attribute):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise make_unknown_name_error(f"function of {location}:", attribute, names)
    return getattr(module, attribute)


def list_user_modules() -> list[ModuleType]:
    """Return the modules that `import_object` has run: the user's files, and the helpers beside them."""
    return [
        module
        for module in list(sys.modules.values())
        if type(module) is ModuleType and isinstance(vars(module).get("__loader__"), _UncachedSourceLoader)
    ]


def _compute_digests(paths: Iterable[Path]) -> dict[Path, str]:
    digests = {}
    for path in paths:
        with suppress(OSError):  # the user's code reports a file that it needs and cannot read
            if path.is_file():
                digests[path] = compute_file_digest(path)
    return digests


@cache
def _is_library_file(filename: str) -> bool:
    """Return whether a file belongs to Python, to an installed distribution or to advhub."""
    path = Path(filename)
    return (
        filename.startswith("<")
        or not {"site-packages", "dist-packages", "advhub_plugins"}.isdisjoint(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or path.is_relative_to(Path(__file__).parent)
    )


def _scan_source(path: Path, package: str, recorder: DependencyRecorder) -> list[str]:
    """Record the weights files that a source file names, and return the modules that it may import."""
    module_names = []
    with suppress(SyntaxError, ValueError):  # the import reports it, if it ever takes place
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names=aliases):
                    module_names += [alias.name for alias in aliases]
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    with suppress(ImportError):
                        parent = importlib.util.resolve_name("." * level + (module or ""), package)
                        module_names += [f"{parent}.{alias.name}" for alias in aliases]
                case ast.Constant(value=str(text)) if text.lower().endswith(_WEIGHTS_SUFFIXES):
                    recorder.paths.update([Path(text).absolute(), path.parent / text])
    return module_names


def _find_helpers(module_names: list[str], directory: Path | None, recorder: DependencyRecorder) -> None:
    """Add the user's modules among `module_names`, and all that those import, without running any."""
    importlib.invalidate_caches()
    visited = set()
    pending = list(module_names)
    while pending:
        module_name = pending.pop()
        if module_name in visited:
            continue
        visited.add(module_name)
        if "." in module_name:
            pending.append(module_name.rpartition(".")[0])
        path = _locate_helper(module_name, directory)
        if path:
            recorder.helper_paths[module_name] = path
            package = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
            pending += _scan_source(path, package, recorder)


def _locate_helper(module_name: str, directory: Path | None) -> Path | None:
    """Return a module's source file, or `None` for a library. `directory` precedes other user paths."""
    top_name, *child_names = module_name.split(".")
    if top_name in _HOST_PACKAGES or top_name in sys.stdlib_module_names:
        return None
    spec = PathFinder.find_spec(top_name)
    if spec and spec.origin and _is_library_file(spec.origin):
        return None
    if directory:
        spec = PathFinder.find_spec(top_name, [str(directory)]) or spec
    for child_name in child_names:
        locations = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(child_name, locations)
    if not (spec and spec.origin and spec.origin.endswith(".py")) or _is_library_file(spec.origin):
        return None
    return Path(spec.origin).absolute()


def _is_stale(module: Any, path: Path) -> bool:
    """Return whether an imported module differs from what importing `path` would give now."""
    if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
        return True
    digests = _digests_at_import.get(path)
    if digests:
        return digests != _compute_digests(digests)
    # The program imported it before any model did.
    bytecode = Path(importlib.util.cache_from_source(str(path)))
    return path.stat().st_mtime > (bytecode.stat().st_mtime if bytecode.is_file() else _IMPORT_TIME)


def _evict_stale_helpers(helper_paths: dict[str, Path]) -> None:
    """Remove all helpers from `sys.modules` if one is stale, since the others may hold its objects."""
    imported_names = helper_paths.keys() & sys.modules.keys()
    paths = frozenset(helper_paths.values())
    _helper_groups.add(paths)
    if any(_is_stale(sys.modules[name], helper_paths[name]) for name in imported_names):
        for name in imported_names:
            del sys.modules[name]
            parent_name, _, child_name = name.rpartition(".")
            if parent_name in sys.modules and parent_name not in helper_paths:  # a namespace package
                vars(sys.modules[parent_name]).pop(child_name, None)
        imported_names = set()
        # Another model's helpers may hold such objects too, so they are stale at its next load.
        for group in _helper_groups:
            if not paths.isdisjoint(group):
                _digests_at_import.update({path: {path: "stale"} for path in group - paths})
    for name, path in helper_paths.items():
        if name not in imported_names or path not in _digests_at_import:
            _digests_at_import[path] = _compute_digests([path])


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_opened_file)


def _record_opened_file(event: str, arguments: Sequence[Any]) -> None:
    """Record a file that the model's code opens for reading, directly or through a library call."""
    if event != "open" or not _active_recorders:
        return
    filename, _, flags = arguments
    if isinstance(filename, int) or flags & (os.O_WRONLY | os.O_RDWR):
        return
    path = Path(os.fsdecode(filename)).absolute()
    if str(path).startswith(_SYSTEM_DIRECTORIES) or _is_library_file(str(path)):
        return
    if path.suffix in (".py", ".pyc"):
        return
    recorder = _active_recorders[0]
    source_paths = {*recorder.paths, *recorder.helper_paths.values()}
    frame: FrameType | None = sys._getframe(1)
    is_read_by_model = False
    while frame:
        source_path = Path(frame.f_code.co_filename)
        is_read_by_model |= source_path in source_paths
        if frame.f_code.co_name == "<module>":
            # A library reads its configuration once in a process, so that must not enter the key.
            if source_path in recorder.helper_paths.values():
                _record_import_input(source_path, path)
            break
        frame = frame.f_back
    if is_read_by_model:
        recorder.paths.add(path)


def _record_import_input(helper_path: Path, path: Path) -> None:
    digests = _digests_at_import.setdefault(helper_path, {})
    if path not in digests:
        digests[path] = ""  # computing the digest opens the file, which must not recurse
        digests.update(_compute_digests([path]))
        if not digests[path]:
            del digests[path]
