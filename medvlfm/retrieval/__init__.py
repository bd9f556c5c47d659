"""Finding the training images that resemble a new one."""
