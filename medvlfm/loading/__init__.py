"""From a recipe to a model on its device."""
