"""Captioning across ranks, and scoring the result."""
