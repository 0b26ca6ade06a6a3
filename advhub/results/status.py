"""The progress of the run in an output directory."""

import json
import os
from dataclasses import dataclass

from advhub.results.chunk_cache import ChunkCache, make_done_key
from advhub.results.manifest import require_manifest
from advhub.results.paths import resolve_path
from advhub.results.schema import CHUNK_DIRECTORY, PLAN_FILE


@dataclass(frozen=True)
class RunStatus:
    """The state of the run that was started last in a directory.

    Attributes:
        cases: For each case, the number of chunks that are `done`, `failed` and `missing`.
        errors: The messages of the failures.
        is_published: Whether results.csv belongs to these chunks.
    """

    cases: dict[str, dict[str, int]]
    errors: list[str]
    is_published: bool

    @property
    def is_complete(self) -> bool:
        """Whether the results are published and free of errors."""
        return self.is_published and not self.errors


def read_run_status(location: str | os.PathLike[str], verify: bool = True) -> RunStatus:
    """Count the chunks of a run.

    Args:
        location: The path or URL of the output directory.
        verify: Whether to read each finished chunk, and count a damaged one as missing.

    Returns:
        The status. It has no cases if the chunks were deleted.

    Raises:
        InputError: The directory contains no run.
    """
    directory = resolve_path(location)
    manifest = require_manifest(directory)
    try:
        plan_summary = json.loads((directory / PLAN_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return RunStatus({}, manifest.get("errors", []), "finished" in manifest)
    cache = ChunkCache(directory / CHUNK_DIRECTORY)
    all_done_keys = cache.list_keys("done")
    all_failed_keys = cache.list_keys("failed")
    cases = {}
    errors = []
    for case_name, case_id in plan_summary["cases"].items():
        keys = {make_done_key(case_id, chunk_id) for chunk_id, _ in plan_summary["chunks"]}
        done_keys = {key for key in keys & all_done_keys if not verify or cache.verify_checksum("done", key)}
        failed_keys = (keys & all_failed_keys) - done_keys
        missing_keys = keys - done_keys - failed_keys
        cases[case_name] = {"done": len(done_keys), "failed": len(failed_keys), "missing": len(missing_keys)}
        first_failure = cache.get("failed", min(failed_keys, default=None))
        if first_failure:
            errors += first_failure["errors"].tolist()
    is_published = manifest.get("key") == plan_summary["key"]
    if is_published:
        errors += manifest["errors"]
    return RunStatus(cases, list(dict.fromkeys(errors)), is_published)
