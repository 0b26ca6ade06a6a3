"""The entry point of `python -m advhub`."""

from advhub.cli import main

main()
