"""Draw boxes, plots and tables."""
