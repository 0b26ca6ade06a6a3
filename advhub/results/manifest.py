"""manifest.json, which marks a directory as a run and describes it."""

import json
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from advhub.errors import InputError
from advhub.redaction import redact_labels, redact_nested
from advhub.results.paths import write_atomic
from advhub.results.schema import FORMAT_VERSION, MANIFEST_FILE

Manifest = dict[str, Any]

_FIELDS_WITH_CREDENTIALS = ("command", "settings", "data", "errors", "checks", "stages")
# Their keys are the user's labels, so a model called `secret` has no secret value.
_LABELED_FIELDS = ("models", "surrogates", "attacks", "tried")


def create_manifest_header(event: str) -> Manifest:
    """Create the first fields of a manifest.

    Args:
        event: `started` or `finished`: the field that receives the current time.

    Returns:
        The format version, advhub's version and the time.
    """
    return {
        "format": FORMAT_VERSION,
        "advhub": version("advhub"),
        event: datetime.now(UTC).isoformat(timespec="seconds"),
    }


def redact_manifest(manifest: Manifest) -> None:
    """Mask the credentials in `manifest`, in place."""
    for name in manifest.keys() & _FIELDS_WITH_CREDENTIALS:
        manifest[name] = redact_nested(manifest[name])
    for name in manifest.keys() & _LABELED_FIELDS:
        labels = redact_labels(manifest[name])
        manifest[name] = {labels[label]: redact_nested(item) for label, item in manifest[name].items()}


def read_manifest(directory: Path) -> Manifest | None:
    """Read a run's manifest.

    Args:
        directory: A local or remote directory.

    Returns:
        The manifest without credentials, or `None` if the directory contains no advhub run.

    Raises:
        InputError: The run has a newer format than this version reads.
    """
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    if not (isinstance(manifest, dict) and "advhub" in manifest and "format" in manifest):
        return None
    if manifest["format"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{directory} has run format {manifest['format']}, and this advhub reads up to "
            f"{FORMAT_VERSION}. Upgrade advhub."
        )
    redact_manifest(manifest)
    return manifest


def require_manifest(directory: Path) -> Manifest:
    """Read the manifest of a directory that must contain a run.

    Args:
        directory: A local or remote directory.

    Returns:
        The manifest without credentials.

    Raises:
        InputError: There is no run, or its format is too new.
    """
    manifest = read_manifest(directory)
    if manifest is None:
        raise InputError(f"{directory} is not a run directory: it has no {MANIFEST_FILE} from advhub.")
    return manifest


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Replace the manifest of `directory` atomically."""
    write_atomic(directory / MANIFEST_FILE, (json.dumps(manifest, indent=1) + "\n").encode())
