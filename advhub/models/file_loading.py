"""Checks and digests that the loaders of model files share."""

from pathlib import Path

from advhub import file_digests
from advhub.errors import InputError

_NON_MODEL_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer instead of the file's content; run `git lfs pull`",
    b"<!doctype html": "a web page, which a failed download leaves; download the file again",
    b"<html": "a web page, which a failed download leaves; download the file again",
    b"\x1f\x8b": "compressed with gzip; decompress it first",
}


def reject_non_model_file(path: Path) -> None:
    """Explain why a loader failed, if the file holds no model in any format.

    Args:
        path: The file that the loader could not read. Anything but a file is ignored.

    Raises:
        InputError: The file is unreadable or empty, a Git LFS pointer, a web page or a gzip archive.
    """
    if not path.is_file():
        return
    try:
        with path.open("rb") as file:
            header = file.read(64)
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}.") from None
    if not header:
        raise InputError(f"{path} is empty (0 bytes). Save or download it again.")
    for signature, description in _NON_MODEL_SIGNATURES.items():
        if header.lstrip().lower().startswith(signature):
            raise InputError(f"{path} is {description}.")


def summarize_error(error: BaseException, max_length: int = 400) -> str:
    """Shorten another library's error message to one paragraph.

    Args:
        error: The exception.
        max_length: The maximum number of characters.

    Returns:
        The start of its message, or its type if it has none.
    """
    message = " ".join(str(error).split()) or type(error).__name__
    return message if len(message) <= max_length else f"{message[: max_length - 1]}…"


def require_trust(trusted: bool, subject: str) -> None:
    """Refuse to load a format that can run code, unless the user allowed it.

    Args:
        trusted: The model's `trusted` option.
        subject: The start of the message, up to "can run code".

    Raises:
        InputError: `trusted` is false.
    """
    if not trusted:
        raise InputError(
            f"{subject} can run code when it is loaded. If you trust where it came from, give this model "
            "the option trusted=True; on the command line, 'LOADER:FILE(trusted=true, ...)'."
        )


def compute_file_digest(path: Path) -> str:
    """Digest the content of a file, or of all files in a directory.

    Args:
        path: The file or directory.

    Returns:
        A hexadecimal digest that does not depend on the location.
    """
    paths = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return file_digests.combine_digests(map(file_digests.compute_file_digest, paths))
