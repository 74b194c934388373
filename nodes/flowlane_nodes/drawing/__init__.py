"""Drawing on frames, and hiding parts of them."""
