"""The trial runs behind `flowlane capacity` and `flowlane tune`."""
