"""From a dataset to batches, for both hosts. It imports neither Lightning nor fastai."""
