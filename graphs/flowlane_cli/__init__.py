"""The `flowlane` command."""

from flowlane_cli.app import main

__all__ = ["main"]
