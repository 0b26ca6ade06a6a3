"""Reuses stored results only after the models have reproduced their recorded behavior."""
