"""Reading all of a dataset, to report what is wrong with it before any training."""
