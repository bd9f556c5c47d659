"""Measurements of medvlfm, beside the stock libraries where they do the same job."""
