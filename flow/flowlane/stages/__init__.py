"""Running a graph's nodes on chunks of frames. Nothing here knows where frames come from."""
