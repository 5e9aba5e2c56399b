"""Detectors, their adapters, and predicting with them."""
