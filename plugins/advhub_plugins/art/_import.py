"""Imports ART, which would otherwise close the program's log handlers as it sets up its own."""

import logging
from importlib import import_module
from typing import Any
from unittest.mock import patch

with patch("logging.config.dictConfig"):
    art: Any = import_module("art")
logging.getLogger("art").addHandler(logging.NullHandler())
