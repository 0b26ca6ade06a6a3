"""Imports Foolbox."""

import os
from importlib import import_module
from typing import Any

os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # or the import fails without a git executable
foolbox: Any = import_module("foolbox")
