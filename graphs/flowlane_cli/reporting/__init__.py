"""What `flowlane report` finds in a run, and the page and trace that show it."""
