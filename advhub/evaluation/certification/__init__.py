"""Certificates by randomized smoothing: the statistical test, and its execution on a batch."""
