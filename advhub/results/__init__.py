"""The output directory and its files. This package imports no framework and no report."""
