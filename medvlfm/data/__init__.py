"""From a downloaded data set to shards, and from shards to batches."""
