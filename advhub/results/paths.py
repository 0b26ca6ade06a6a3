"""File operations that work alike on local paths and on URLs."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, cast
from urllib.parse import parse_qsl, unquote, urlsplit
from urllib.request import url2pathname

from advhub.errors import InputError
from advhub.redaction import redact_urls

TEMPORARY_NAME_PATTERN = re.compile(r"\.partial-[0-9a-f]{32}")

_URL = re.compile(r"(?P<scheme>\w{2,})://(?:(?P<user_info>[^/:]*:.*|[^/]*)@)?(?P<location>.*)", re.DOTALL)
_MAX_CONCURRENT_REQUESTS = 16


def resolve_path(location: str | os.PathLike[str]) -> Path:
    """Convert a path or a URL to a path object.

    Args:
        location: A local path, a `file://` URL, or a URL that fsspec supports, such as `s3://bucket/run`.

    Returns:
        An absolute `Path`, or a remote path with the same interface. A URL's credentials become options
        of the file system, and are not part of the path.

    Raises:
        InputError: The URL is invalid or refused, or the package for its protocol is not installed.
    """
    if not is_local(cast(Path, location)):
        return cast(Path, location)
    url = _URL.fullmatch(str(location))
    if url is None:
        return Path(location).expanduser().absolute()
    if url["scheme"].lower() in ("file", "local"):
        parts = urlsplit(url.string)
        if parts.netloc not in ("", "localhost"):
            raise InputError(f"{location} names a host. Write a local URL as file:///absolute/path.")
        return Path(url2pathname(url["location"].removeprefix(parts.netloc))).absolute()
    try:
        return _open_remote_path(url)
    except ImportError as error:
        raise InputError(f"Cannot reach {location}: {error}. For S3, run: pip install 'advhub[s3]'") from None
    except (ValueError, TypeError) as error:
        # A URL parser quotes the part of a password that it takes for a port.
        reason = "the URL is not valid. Percent-encode its password." if url["user_info"] else error
        raise InputError(f"Cannot reach {location}: {reason}") from None
    except Exception as error:  # some file systems connect at once, and each has its own exceptions
        raise InputError(f"Cannot reach {location}: {error!r}") from None


def _open_remote_path(url: re.Match[str]) -> Path:
    from upath import UPath

    path = UPath(url.string, use_listings_cache=False)
    # FTP and others parse their URL themselves, and HTTP needs it whole. S3 takes it for a bucket and a key.
    if redact_urls(str(path)) != str(path) and not path.protocol.startswith("http"):
        location, _, query = url["location"].partition("?")
        options = dict(parse_qsl(query))
        if url["user_info"]:
            username, _, password = url["user_info"].partition(":")
            options |= {"username": unquote(username), "password": unquote(password)}
        path = UPath(f"{url['scheme']}://{location}", use_listings_cache=False, **options)
    path.fs  # noqa: B018 (imports the protocol's package)
    return cast(Path, path)


def is_local(path: Path) -> bool:
    """Return whether `path` is on the local file system."""
    return getattr(path, "protocol", "") in ("", "file", "local")


def _get_remote(path: Path) -> tuple[Any, str]:
    """Return the fsspec file system of a remote path, and the path within it."""
    remote_path = cast(Any, path)
    return remote_path.fs, remote_path.path


def _is_object_store(path: Path) -> bool:
    """Object stores have no directories, write atomically, and accept concurrent requests."""
    return not is_local(path) and bool(_get_remote(path)[0].async_impl)


def make_temporary_name() -> str:
    """Return a new name that matches `TEMPORARY_NAME_PATTERN`."""
    return f".partial-{uuid.uuid4().hex}"


@contextmanager
def _replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` at the end of the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(make_temporary_name())
    try:
        yield temporary_path
        if is_local(path):
            temporary_path.replace(path)
        else:
            file_system, destination = _get_remote(path)
            file_system.mv(_get_remote(temporary_path)[1], destination)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def write_atomic(path: Path, content: bytes) -> None:
    """Write a file so that readers see either its previous content or all of the new content.

    Args:
        path: A local or remote file. Missing parent directories are created.
        content: The new content.
    """
    if _is_object_store(path):
        path.write_bytes(content)
        return
    with _replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def _stream_atomic(source: Path, destination: Path) -> None:
    with (
        source.open("rb") as source_file,
        _replace_atomically(destination) as temporary_path,
        temporary_path.open("wb") as destination_file,
    ):
        shutil.copyfileobj(source_file, destination_file)


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the local or remote file `path`, without holding it in memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def install_file(source: Path, destination: Path) -> None:
    """Replace the local or remote file `destination` atomically by the local file `source`."""
    if is_local(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.replace(destination)
    elif _is_object_store(destination):
        file_system, key = _get_remote(destination)
        file_system.put_file(str(source), key)
    else:
        _stream_atomic(source, destination)


def copy_file(source: Path, destination: Path) -> None:
    """Copy a file atomically within one file system, as a hard link or on the server where possible.

    Args:
        source: The file.
        destination: The copy, which must not exist.

    Raises:
        FileNotFoundError: `source` does not exist.
    """
    if _is_object_store(source):
        file_system, source_key = _get_remote(source)
        file_system.cp_file(source_key, _get_remote(destination)[1])
        return
    if is_local(source):
        destination.parent.mkdir(parents=True, exist_ok=True)
        # With FileExistsError, another process has made the copy. Other errors: no support for hard links.
        with suppress(OSError):
            destination.hardlink_to(source)
        if destination.exists():
            return
    _stream_atomic(source, destination)


def list_files(directory: Path, entries: Iterable[str] = ("",)) -> set[str]:
    """List files recursively.

    Args:
        directory: A local or remote directory. It need not exist.
        entries: The names of its files and subdirectories to search. Default: all.

    Returns:
        POSIX paths relative to `directory`.
    """
    names: set[str] = set()
    for path in (directory / entry for entry in entries):
        if is_local(path):
            files = (file for file in (path, *path.rglob("*")) if file.is_file())
            names.update(file.relative_to(directory).as_posix() for file in files)
        else:
            file_system, root = _get_remote(directory)
            keys = file_system.find(_get_remote(path)[1])
            names.update(PurePosixPath(key).relative_to(root).as_posix() for key in keys)
    return names


def apply_to_files(operation: Callable[[str], object], directory: Path, names: Iterable[str]) -> None:
    """Call `operation` with each of `names`, concurrently if `directory` is in an object store."""
    if _is_object_store(directory):
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
            list(executor.map(operation, sorted(names)))
    else:
        for name in sorted(names):
            operation(name)


def delete_file(path: Path) -> None:
    """Delete a local or remote file, if it exists."""
    with suppress(FileNotFoundError):
        if is_local(path):
            path.unlink()
        elif _is_object_store(path) or path.exists():  # FTP has its own exception for a missing file
            file_system, key = _get_remote(path)
            file_system.rm_file(key)  # `rm` would expand brackets in the name as a glob pattern


def delete_files(directory: Path, names: set[str]) -> None:
    """Delete the files `names`, relative to `directory`, and the subdirectories that become empty."""
    apply_to_files(lambda name: delete_file(directory / name), directory, names)
    if _is_object_store(directory):
        return
    parents = {parent for name in names for parent in PurePosixPath(name).parents[:-1]}
    for path in (directory / str(parent) for parent in sorted(parents, reverse=True)):
        with suppress(OSError):  # it is not empty, or another shard has deleted it
            if is_local(path):
                path.rmdir()
            elif path.is_dir() and not any(path.iterdir()):
                file_system, key = _get_remote(path)
                file_system.rmdir(key)
