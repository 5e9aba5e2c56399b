"""Mean average precision, over a whole dataset and across ranks."""
