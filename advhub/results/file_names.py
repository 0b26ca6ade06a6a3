"""File names derived from users' text."""

import os
import re
import unicodedata
from collections import Counter

_MAX_NAME_BYTES = 240  # file systems allow 255; the remainder is for a number and a suffix


def sanitize_path_component(text: str) -> str:
    """Return `text` as one path component that is valid on all platforms and cannot leave its directory."""
    sanitized = re.sub(r'[<>:"/\\|?*\x00-\x1f]|^\.+$|^$', "_", text)
    return os.fsencode(sanitized)[:_MAX_NAME_BYTES].decode(errors="ignore") or "_"


class UniqueNameAllocator:
    """Allocates names that remain distinct on case-insensitive file systems."""

    def __init__(self) -> None:
        self._request_counts: Counter[str] = Counter()

    def make_unique(self, name: str) -> str:
        """Return `name`, with a numeric suffix if it has been allocated before."""
        normalized = unicodedata.normalize("NFC", name).casefold()
        self._request_counts[normalized] += 1
        request_count = self._request_counts[normalized]
        return name if request_count == 1 else self.make_unique(f"{name}-{request_count}")

    def allocate_name(self, text: str) -> str:
        """Return a unique path component, derived from `text`, that needs no quoting in a shell."""
        return self.make_unique(sanitize_path_component(re.sub(r"[^\w.+-]+", "-", text).strip("-.+")))
