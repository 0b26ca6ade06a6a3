"""Displays, exports and compares finished runs. This package imports no framework."""
