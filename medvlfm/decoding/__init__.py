"""Search over a language model's next-token scores."""
