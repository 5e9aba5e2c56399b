"""From a dataset to batches, for Lightning and fastai alike. It imports neither of them."""
