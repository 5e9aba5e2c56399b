"""The annotations of a whole dataset in flat arrays, and building them from what was read."""
