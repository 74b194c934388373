"""What a run says about itself: reports, events and the summary."""
