"""Camera and radar models, and the ground truth of their measurements."""
