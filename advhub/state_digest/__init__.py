"""Digests the current state of arbitrary objects, to decide whether stored results still hold."""

from advhub.state_digest.hasher import compute_state_digest

__all__ = ["compute_state_digest"]
