"""Package discovery for the host and its bundled plugins."""

from setuptools import find_packages, setup

# `packages = find:` in setup.cfg searches one root only, and would drop the plugins.
setup(packages=find_packages(include=["advhub", "advhub.*"]) + find_packages("plugins"))
