"""Drawing boxes, charts and tables."""
