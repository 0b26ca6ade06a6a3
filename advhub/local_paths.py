"""Checks the paths that users give."""

from pathlib import Path

from advhub.errors import InputError


def require_existing_path(name: str | Path) -> Path:
    """Resolve the name of a file or directory.

    Args:
        name: The path, in which `~` is the home directory.

    Returns:
        The expanded path.

    Raises:
        InputError: Nothing exists at the path, or it is a link to nothing.
    """
    path = Path(name).expanduser()
    if path.exists():
        return path
    if path.is_symlink():
        raise InputError(f"{name} is a symbolic link to {path.readlink()}, which does not exist.")
    raise InputError(f"The file {name} does not exist.")
