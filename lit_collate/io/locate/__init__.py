"""Find the files of a dataset, and the image that an annotation names."""
