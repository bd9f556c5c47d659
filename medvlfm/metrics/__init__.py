"""Caption metrics, and the protocols that say how they are applied."""
