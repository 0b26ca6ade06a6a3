"""Digests of Python source as it is on disk now, with the helper modules and data files that it uses."""

import ast
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from advhub.file_digests import (
    combine_digests,
    compute_file_digest,
    compute_path_digest,
    find_named_paths,
    iterate_files,
)

_HOST_PACKAGE = "advhub"
_BUNDLED_PLUGINS_PACKAGE = "advhub_plugins"
_MAX_HELPER_FILE_COUNT = 100  # a larger installed package is a library, and counts by its version files
_VERSION_FILES = ("__init__.py", "version.py", "_version.py")


class _SourceRoot(NamedTuple):
    """An outermost regular package, or a module that is in none."""

    name: str
    path: Path

    @property
    def is_bundled(self) -> bool:
        return self.name.partition(".")[0] in (_HOST_PACKAGE, _BUNDLED_PLUGINS_PACKAGE)

    @property
    def is_installed(self) -> bool:
        return not self.is_bundled and not {"site-packages", "dist-packages"}.isdisjoint(self.path.parts)

    def list_source_files(self) -> list[str]:
        if self.path.is_file():
            return [str(self.path)]
        return [file for file in iterate_files(self.path) if file.endswith(".py")]


class _References(NamedTuple):
    imports: list[tuple[int, str]]  # the number of leading dots, and the dotted name
    strings: list[str]


# For each source file: its module and spec when it was last seen, and the digest of the code that it runs.
_imported_versions: dict[str, tuple[object, object, str]] = {}


def compute_source_digest(module_name: str) -> str | None:
    """Compute a digest of a module's package, and of the helper modules that the package imports.

    The files are checked at every call. Any module of advhub stands for all of advhub. In an installed
    library, only the subpackage that contains the module counts.

    Args:
        module_name: The module's absolute name.

    Returns:
        The digest, or `None` ("never reuse") if the module has no readable source, as in a notebook.

    Raises:
        ModuleNotFoundError: `module_name` is within advhub or its bundled plugins, and does not exist.
    """
    is_bundled = module_name.partition(".")[0] in (_HOST_PACKAGE, _BUNDLED_PLUGINS_PACKAGE)
    if is_bundled and module_name not in sys.modules and find_spec(module_name) is None:
        raise ModuleNotFoundError(f"module_name={module_name!r} does not exist.", name=module_name)
    root = _find_root(module_name)
    if root is None:
        return None
    if root.is_installed and root.path.is_dir():
        file = _find_module_file(module_name) or root.path / "__init__.py"
        return _compute_files_digest(_SourceRoot(".".join(_list_package_parts(root, file)), file.parent))
    return _compute_closure_digest([root], includes_data=False)


def compute_plugin_digest(hook_module_name: str, factory_module_name: str) -> str | None:
    """Compute a digest of a plugin's code, helper modules and data files.

    Data files are all files in its packages, and the files that string literals in its source name.

    Args:
        hook_module_name: The module that implements the plugin's hooks.
        factory_module_name: The module that contains a component's factory. It may belong to a library.

    Returns:
        The digest, or `None` ("never reuse") if a part cannot be read.
    """
    hook_root = _find_root(hook_module_name)
    factory_root = _find_root(factory_module_name)
    if hook_root is None or factory_root is None:
        return None
    return _compute_closure_digest([hook_root, factory_root], includes_data=True)


def _list_package_parts(root: _SourceRoot, file: Path) -> list[str]:
    return [root.name, *file.parent.parts[len(root.path.parts) :]]


def _find_module_file(module_name: str) -> Path | None:
    module = sys.modules.get(module_name)
    if module is not None:
        file = getattr(module, "__file__", None)
    else:
        try:
            file = getattr(find_spec(module_name), "origin", None)
        except (ImportError, ValueError):
            return None
    return Path(file) if isinstance(file, str) and Path(file).is_file() else None


def _find_root(module_name: str) -> _SourceRoot | None:
    """Search from the outside in, so that only namespace packages, which run no code, are imported."""
    parts = module_name.split(".")
    for part_count in range(1, len(parts) + 1):
        name = ".".join(parts[:part_count])
        if name == _BUNDLED_PLUGINS_PACKAGE and len(parts) > 1:  # its plugins are independent
            continue
        file = _find_module_file(name)
        if file is not None:
            return _SourceRoot(name, file.parent if file.name == "__init__.py" else file)
    return None


def _compute_closure_digest(roots: list[_SourceRoot], includes_data: bool) -> str | None:
    """Digest `roots` and all that they import, transitively. The first root is never taken for a library."""
    digests: dict[Path, str | None] = {}
    pending = list(roots)
    try:
        while pending:
            root = pending.pop(0)
            if root.path in digests:
                continue
            if root.is_installed and root.path.is_dir() and root.path != roots[0].path:
                digests[root.path] = _compute_dependency_digest(root)
                continue
            digests[root.path] = _compute_files_digest(root)
            if root.is_bundled:  # these import only advhub and libraries, and have no data files
                continue
            data_paths = [root.path] if root.path.is_dir() else []
            for file in root.list_source_files():
                references = _parse_references(file, compute_file_digest(file))
                pending += _resolve_imports(root, Path(file), references)
                data_paths += _resolve_data_paths(root, references) if includes_data else []
            for path in data_paths if includes_data else ():
                digests[path / "*"] = compute_path_digest(path)
    except OSError:
        return None
    return None if None in digests.values() else combine_digests(map(str, digests.values()))


def _compute_dependency_digest(root: _SourceRoot) -> str | None:
    if len(list(islice(iterate_files(root.path), _MAX_HELPER_FILE_COUNT + 1))) <= _MAX_HELPER_FILE_COUNT:
        return compute_path_digest(root.path)
    version_files = (root.path / name for name in _VERSION_FILES)
    return combine_digests(compute_file_digest(file) for file in version_files if file.is_file())


def _compute_files_digest(root: _SourceRoot) -> str:
    parts = []
    prefix = str(root.path)
    for file in root.list_source_files():
        relative_name = file.removeprefix(prefix).removesuffix(".py").replace(os.sep, ".")
        module_name = root.name + relative_name.removesuffix(".__init__")
        digest = compute_file_digest(file)
        parts += [relative_name, digest, _get_imported_digest(module_name, file, digest)]
    return combine_digests(parts)


def _get_imported_digest(module_name: str, file: str, digest: str) -> str:
    """Return the digest of the code that this process runs, which an edit of `file` does not change.

    Without it, results of the old code would be stored under the key of the new code.
    """
    module = sys.modules.get(module_name)
    spec = getattr(module, "__spec__", None)  # `importlib.reload` replaces it
    last_module, last_spec, last_digest = _imported_versions.get(file, (module, spec, digest))
    # A module that was first imported since the last call may have been imported before the edit.
    if module is not None and (last_module is None or (last_module is module and last_spec is spec)):
        digest = last_digest
    _imported_versions[file] = (module, spec, digest)
    return digest


@lru_cache(maxsize=4096)
def _parse_references(file: str, digest: str) -> _References:
    """`digest` only keys the cache. A file that is not valid Python refers to nothing."""
    references = _References([], [])
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            match node:
                case ast.Import(names=aliases):
                    references.imports.extend((0, alias.name) for alias in aliases)
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    prefix = f"{module}." if module else ""
                    references.imports.extend((level, prefix + alias.name) for alias in aliases)
                case ast.Call(
                    func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(value=str(name)), *_],
                ):
                    references.imports.append((0, name))
                case ast.Constant(value=str(text)) if "\n" not in text:
                    references.strings.append(text)
    return references


def _resolve_imports(root: _SourceRoot, file: Path, references: _References) -> Iterator[_SourceRoot]:
    for level, name in dict.fromkeys(references.imports):
        top_level_name = name.partition(".")[0]
        if level and root.path.is_dir():  # within the root
            continue
        if not level and top_level_name in (*sys.stdlib_module_names, _HOST_PACKAGE, ""):
            continue
        imported_root = None if level else _find_root(name)
        sibling = file.with_name(f"{top_level_name}.py")
        if imported_root is not None:
            yield imported_root
        elif sibling.is_file():  # its directory was on sys.path during the import, or is a namespace package
            yield _SourceRoot(top_level_name, sibling)


def _resolve_data_paths(root: _SourceRoot, references: _References) -> Iterator[Path]:
    for text in dict.fromkeys(references.strings):
        if text.endswith(".log") or not any(map(str.isalnum, text)):
            continue
        yield from (path for path in find_named_paths(text) if path.is_file())
        # A single module keeps its data beside it. There, a name may also be that of a package.
        for path in find_named_paths(root.path.parent / text.lstrip("/")) if root.path.is_file() else ():
            if path.is_file() or not ((path / "__init__.py").exists() or root.is_installed):
                yield path
