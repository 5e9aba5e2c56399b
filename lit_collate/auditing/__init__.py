"""Reading all of a data set, to report what is wrong with it before any training."""
