"""Images in, captions out, for every kind of model."""
