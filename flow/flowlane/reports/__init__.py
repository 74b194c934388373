"""What a run tells of itself: results, frame reports, events and the summary."""
