"""Reading settings the way graphs do, for plugins and tools that have settings of their own."""

from flowlane.config.conversion import convert
from flowlane.config.document import read_text, read_yaml
from flowlane.config.options import Option, check_options, options_of
from flowlane.config.plugins import find_plugin, plugin_names
from flowlane.config.text import ConfigError, Text, unknown
from flowlane.config.types import type_name
from flowlane.credentials import redact, with_credentials

__all__ = [
    "ConfigError",
    "Option",
    "Text",
    "check_options",
    "convert",
    "find_plugin",
    "options_of",
    "plugin_names",
    "read_text",
    "read_yaml",
    "redact",
    "type_name",
    "unknown",
    "with_credentials",
]
