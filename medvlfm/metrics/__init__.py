"""Caption metrics and the protocols that say how text is cleaned for them."""
