"""The HTTP server behind `flowlane serve`."""
