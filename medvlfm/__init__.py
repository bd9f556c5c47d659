"""Train, run and score medical image captioners."""
