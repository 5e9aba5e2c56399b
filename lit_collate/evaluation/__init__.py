"""Predict with a trained detector, and score its predictions."""
