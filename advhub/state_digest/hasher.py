"""Traverses an object graph, and hashes its values."""

import copyreg
import hashlib
import logging
import os
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from advhub.file_digests import compute_file_digest
from advhub.state_digest.array_state import describe_framework_object
from advhub.state_digest.code_state import (
    describe_class,
    describe_code,
    describe_function,
    describe_module,
    identify_library_object,
    is_library_module,
    is_user_function,
)

Describer = Callable[[object], object]
StringVisitor = Callable[[str], None]

_MAX_OBJECT_COUNT = 1_000_000
_MAX_PATH_LENGTH = 1024
_SCALAR_TYPES = (type(None), type(Ellipsis), type(NotImplemented), bool, int, float, complex)
_STATELESS_TYPES = (type(threading.Lock()), type(threading.RLock()), logging.Logger)
# Every attack seeds these, so their current state does not matter.
_GLOBAL_GENERATORS = (random.seed.__self__, np.random.mtrand._rand)  # type: ignore[attr-defined]


class _UnverifiableStateError(Exception):
    pass


def _get_library_identity(value: Any) -> object:
    """Return the identity of a callable that a library exports under its own name, or `None`."""
    module_name = getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if not (isinstance(module_name, str) and isinstance(name, str) and module_name in sys.modules):
        return None
    is_exported = vars(sys.modules[module_name]).get(name) is value
    if is_exported and is_library_module(module_name) and not is_user_function(value):
        return identify_library_object(module_name, name)
    return None


def _describe_by_pickle_protocol(value: Any) -> object:
    reducer = copyreg.dispatch_table.get(type(value))
    reduction = reducer(value) if reducer else value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if isinstance(reduction, str):
        return (type(value), reduction)
    # `__getstate__` may leave out attributes that affect a call; the last entries are iterators of items.
    attributes = None if is_library_module(type(value).__module__) else getattr(value, "__dict__", None)
    return (reduction[:3], [list(items or ()) for items in reduction[3:5]], attributes)


def _describe_object(value: Any) -> object:
    """Return simpler values that represent the state of `value`."""
    if isinstance(value, type):
        return describe_class(value)
    if hasattr(type(value), "get_digest_state"):
        state = value.get_digest_state()
        if state is None:
            raise _UnverifiableStateError
        return state
    state = describe_framework_object(value)
    if state is not NotImplemented:
        return state
    if isinstance(value, ModuleType):
        return describe_module(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, MappingProxyType):
        return dict(value)
    if isinstance(value, property):
        return (value.fget, value.fset)
    if isinstance(value, cached_property):
        return value.func
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, weakref.ref):
        return value()
    if isinstance(value, _STATELESS_TYPES) or any(
        value is singleton for singleton in (*_GLOBAL_GENERATORS, sys.stdout, sys.stderr)
    ):
        return "stateless"
    return _describe_callable(value) if callable(value) else _describe_by_pickle_protocol(value)


def _describe_callable(value: Any) -> object:
    if isinstance(value, MethodType):
        return (value.__func__, value.__self__)
    library_identity = _get_library_identity(value)
    if library_identity:
        return library_identity
    if isinstance(value, FunctionType):
        return describe_function(value)
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes and is_library_module(type(value).__module__):
        # A decorator's object, such as `jax.jit` or `lru_cache` returns. Its other attributes are caches.
        return (type(value), attributes["__wrapped__"], list(filter(is_user_function, attributes.values())))
    return _describe_by_pickle_protocol(value)


class _StateHasher:
    def __init__(self, describe: Describer | None, visit_string: StringVisitor | None) -> None:
        self._visit_string = visit_string
        self._describe = describe
        self._hash = hashlib.sha256()
        # The objects are kept alive, or a temporary one could pass its `id` on to another.
        self._visited: dict[int, tuple[int, object]] = {}

    def get_digest(self) -> str:
        return self._hash.hexdigest()[:32]

    def _add_token(self, tag: str, text: object) -> None:
        self._hash.update(f"{tag} {text}\n".encode(errors="backslashreplace"))

    def add_value(self, value: Any) -> None:
        value_type = type(value)
        if value_type in _SCALAR_TYPES:
            self._add_token("scalar", hex(value) if value_type is int else repr(value))
        elif value_type is str:
            self._add_string(value)
        elif value_type in (bytes, bytearray, memoryview):
            self._add_token("bytes", len(value))
            self._hash.update(value)
        elif value_type is tuple:
            self._add_token("tuple", len(value))
            for element in value:
                self.add_value(element)
        elif value_type in (set, frozenset):  # their order differs between processes
            self._add_token("set", sorted(self._digest_separately(element) for element in value))
        elif value_type is CodeType:
            self.add_value(describe_code(value))
        elif id(value) in self._visited:
            self._add_token("reference", self._visited[id(value)][0])
        else:
            self._add_mutable_object(value)

    def _add_string(self, text: str) -> None:
        self._add_token("string", repr(text))
        if self._visit_string and len(text) <= _MAX_PATH_LENGTH:
            self._visit_string(text)
        # Unlike `Path`, these two functions accept any text.
        if len(text) <= _MAX_PATH_LENGTH and os.path.isfile(path := os.path.expanduser(text)):  # noqa: PTH111, PTH113
            self._add_token("file", compute_file_digest(Path(path)))

    def _digest_separately(self, value: object) -> str:
        hasher = _StateHasher(self._describe, self._visit_string)
        if type(value) not in (str, *_SCALAR_TYPES):
            hasher._visited = dict(self._visited)
        hasher.add_value(value)
        return hasher.get_digest()

    def _add_mutable_object(self, value: Any) -> None:
        if len(self._visited) >= _MAX_OBJECT_COUNT:
            raise _UnverifiableStateError
        self._visited[id(value)] = (len(self._visited), value)
        if type(value) is dict:
            self._add_token("dict", len(value))
            for key, element in list(value.items()):
                if type(key) is str:
                    self._add_token("key", repr(key))
                else:
                    self.add_value(key)
                self.add_value(element)
        elif type(value) is list:
            self._add_token("list", len(value))
            for element in value:
                self.add_value(element)
        else:
            state = self._describe(value) if self._describe else NotImplemented
            self._add_token("object", "")
            self.add_value(_describe_object(value) if state is NotImplemented else state)


def compute_state_digest(
    *values: object, describe: Describer | None = None, visit_string: StringVisitor | None = None
) -> str | None:
    """Digest the current state of objects. Equal state gives an equal digest in another process.

    The state comprises attributes, tensors and arrays, the hooks of torch modules, the user's classes and
    functions with the closures, globals and helper modules that they use, and the contents of each file that
    a string or path among these names. Code of installed libraries counts by name, version and source file.
    An object with a `get_digest_state()` method is represented by its result, where `None` is unverifiable.

    Args:
        *values: The objects.
        describe: Called on each object other than a built-in scalar or container. It returns the values that
            represent the object, or `NotImplemented` for the default. If it raises, the result is `None`.
        visit_string: Called on each string of the state that is short enough to be a path.

    Returns:
        The digest, or `None` if some state cannot be read and results must not be reused.
    """
    hasher = _StateHasher(describe, visit_string)
    try:
        hasher.add_value(values)
    except Exception:  # the pickle protocol runs foreign code, which refuses with any exception type
        return None
    return hasher.get_digest()
