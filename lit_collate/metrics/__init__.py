"""Mean average precision, over a whole data set and across ranks."""
