"""Loads and validates models, images and labels before the first attack."""
