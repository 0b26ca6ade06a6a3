"""Converts chunk results into tables, example images and the manifest."""
