"""Reads the model files of Keras 3 and, through tf-keras, of Keras 2."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import h5py

from advhub import InputError
from advhub.models import import_object, reject_non_model_file, require_trust, summarize_error
from advhub_plugins.tensorflow.runtime import keras, tf

_UNKNOWN_OBJECT_PATTERN = re.compile(
    r"Could not locate (?:class|function) '([^']+)'|Unknown (?:layer|activation function|object): '?([\w>]+)"
    r"|Could not interpret activation function identifier: (\w+)"
)
# What a Keras 2 file may name without `trusted`. tf-keras resolves any other name to arbitrary code.
_SAFE_MODULE_PATTERN = re.compile(
    r"keras(\.(layers|initializers|regularizers|constraints|activations|mixed_precision))?"
    r"|(tf_)?keras(\.src)?\.(engine\.functional|layers\.core\.tf_op_layer)"
)
_SAFE_FUNCTION_PATTERN = re.compile(
    r"(compat\.v1\.)?((math|nn|image|linalg|__operators__)\.\w+|cast|clip_by_value|concat|convert_to_tensor"
    r"|expand_dims|identity|ones_like|pad|repeat|reshape|reverse|roll|shape|split|squeeze|stack|tile|transpose"
    r"|unstack|where|zeros_like)"
)


class _KerasFile(NamedTuple):
    """What a model file states about itself."""

    suffix: str  # by which Keras recognizes its format
    version: str
    config: Any


def _inspect_file(path: Path) -> _KerasFile:
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise InputError(f"The directory {path} holds neither saved_model.pb nor a Keras config.json.")
        return _KerasFile("", keras.__version__, None)
    reject_non_model_file(path)
    if h5py.is_hdf5(path):
        try:
            with h5py.File(path, "r") as file:
                config = file.attrs.get("model_config")
                version = file.attrs.get("keras_version", "")
        except OSError as error:
            raise InputError(f"h5py cannot open {path}: {error}") from error
        if config is None:
            raise InputError(
                f"{path} holds weights but no architecture. Write "
                f"'tensorflow:FILE.py:FUNCTION(weights=\"{path.name}\", ...)'."
            )
        return _KerasFile(
            ".h5", version.decode() if isinstance(version, bytes) else version, json.loads(config)
        )
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if {"config.json", "metadata.json"} <= set(archive.namelist()):
                version = json.loads(archive.read("metadata.json")).get("keras_version", "")
                return _KerasFile(".keras", version, json.loads(archive.read("config.json")))
        raise InputError(
            f"{path} is a ZIP archive without config.json and metadata.json, so not a Keras model."
        )
    with path.open("rb") as file:
        header = file.read(24)
    raise InputError(
        f"{path} is neither a complete ZIP archive (.keras) nor an HDF5 file (.h5): its "
        f"{path.stat().st_size} bytes start with {header!r}."
    )


def _iterate_mappings(config: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(config, Mapping):
        yield config
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from _iterate_mappings(item)


def _find_executable_entry(config: Any) -> str | None:
    """Return the first entry of a Keras 2 config that could run code, since tf-keras does not check."""
    for entry in _iterate_mappings(config):
        class_name = str(entry.get("class_name", "Layer"))
        module = entry.get("module")
        function = entry.get("function")
        if class_name in ("Lambda", "__lambda__"):
            return "a Lambda layer"
        if function is not None and not _SAFE_FUNCTION_PATTERN.fullmatch(str(function)):
            return f"the function {function!s:.60}"
        if module is not None and not (
            _SAFE_MODULE_PATTERN.fullmatch(str(module)) and class_name.isidentifier()
        ):
            return f"the object {module!s:.60}.{class_name:.60}"
        if class_name == "function" and not hasattr(keras.activations, str(entry.get("config"))):
            return f"the function {entry.get('config')!s:.60}"
    return None


def _resolve_custom_objects(custom_objects: Any) -> dict[str, Any]:
    if isinstance(custom_objects, Mapping):
        entries = list(custom_objects.items())
    else:
        values = custom_objects if isinstance(custom_objects, list | tuple) else [custom_objects]
        entries = [(None, value) for value in values if value is not None]
    objects = {}
    for name, value in entries:
        resolved = import_object(value) if isinstance(value, str) else value
        if not callable(resolved):
            raise InputError(
                f"custom_objects must hold classes, functions or FILE.py:NAME, not {value!r:.80}."
            )
        objects[name or resolved.__name__] = resolved
        if hasattr(resolved, "__name__"):  # a registered class is saved as PACKAGE>NAME
            objects.setdefault(keras.saving.get_registered_name(resolved), resolved)
    return objects


@contextmanager
def _link_with_suffix(path: Path, suffix: str) -> Iterator[str]:
    """Keras selects its reader by the suffix, but TensorFlow before 2.13 wrote HDF5 to `.keras` files."""
    if not suffix or path.suffix == suffix:
        yield str(path)
        return
    with TemporaryDirectory() as directory:
        link = Path(directory, f"model{suffix}")
        link.symlink_to(path.resolve())
        yield str(link)


def _list_causes(error: BaseException) -> list[BaseException]:
    """Return an exception and its causes, innermost first."""
    cause = error.__cause__ or error.__context__
    return [*(_list_causes(cause) if cause else ()), error]


def _make_tf_keras_error(path: Path, version: str, problem: str) -> InputError:
    release = ".".join(tf.__version__.split(".")[:2])
    return InputError(
        f"{path} is a Keras 2 file (version {version}), and {problem}. Install the tf-keras that matches "
        f"your TensorFlow: pip install 'tf-keras=={release}.*', which is the extra advhub[tf-keras]."
    )


def _explain_failure(path: Path, errors: list[Exception], trusted: bool) -> InputError | None:
    """Return an error for a cause that the user can remove with an option, if there is one."""
    for message in (str(cause) for error in errors for cause in _list_causes(error)):
        if "safe_mode" in message:
            require_trust(trusted, f"{path} has a Lambda layer or the like, which")
        match = _UNKNOWN_OBJECT_PATTERN.search(message)
        name = match and next(filter(None, match.groups())).rpartition(">")[2]
        if name and not name.endswith(("OpLambda", "Functional")):  # those belong to Keras 2
            return InputError(
                f"{path} uses the custom object {name!r}, whose code is not in the file. Give "
                f"custom_objects={{{name!r}: {name}}} or, on the command line, "
                f'custom_objects="FILE.py:{name}".'
            )
    return None


def load_keras_file(path: Path, trusted: bool, custom_objects: Any) -> Any:
    """Load a Keras model with the major version of Keras that saved it, where that is installed.

    Args:
        path: A `.keras` archive or directory, or an HDF5 file. Its content determines the format.
        trusted: Whether code in the file, such as a Lambda layer, may run.
        custom_objects: See `from_keras`.

    Returns:
        A `keras.Model` or a `tf_keras.Model`.

    Raises:
        InputError: The file holds no model, needs `trusted`, `custom_objects` or tf-keras, or Keras fails.
    """
    suffix, version, config = _inspect_file(path)
    objects = _resolve_custom_objects(custom_objects)
    is_keras_2 = version.startswith(("1.", "2."))
    has_tf_keras = find_spec("tf_keras") is not None
    packages = [keras]
    if is_keras_2 and has_tf_keras:
        executable_entry = _find_executable_entry(config)
        if executable_entry:
            require_trust(trusted, f"{path} has {executable_entry}, which")
        packages.insert(0, import_module("tf_keras"))
    if is_keras_2 and '"hard_sigmoid"' in json.dumps(config):  # Keras 3 changed its slope from 1/5 to 1/6
        packages.remove(keras)
        if not packages:
            raise _make_tf_keras_error(path, version, "Keras 3 defines its hard_sigmoid differently")

    errors = []
    for package in packages:  # Keras 3 comes second, for custom objects that were ported to it
        try:
            with _link_with_suffix(path, suffix) as file_name:
                return package.models.load_model(
                    file_name, custom_objects=objects, compile=False, safe_mode=not trusted
                )
        except Exception as error:  # deserialization runs the constructors of arbitrary layers
            errors.append(error)
    explanation = _explain_failure(path, errors, trusted)
    cause = summarize_error(_list_causes(errors[0])[0])
    if explanation is None and is_keras_2 and not has_tf_keras:
        explanation = _make_tf_keras_error(path, version, f"Keras 3 cannot rebuild it ({cause})")
    raise explanation or InputError(
        f"Keras {packages[0].__version__} cannot rebuild the model in {path}, "
        f"which Keras {version} saved: {cause}"
    ) from errors[0]
