"""What a run stores on disk."""
