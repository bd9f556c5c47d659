"""The whole path on drawn images."""
