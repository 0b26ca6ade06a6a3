"""Executes one job: attacks a group of chunks, validates the images, and scores them."""
