"""Flowlane and its peers, each as a generator of (stream, frame, detections)."""
