"""The settings of an experiment, and the evaluation cases that they specify."""
