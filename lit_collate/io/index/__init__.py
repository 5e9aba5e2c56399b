"""The index, which holds a dataset's annotations in flat arrays, and how it is built."""
