"""Answers from a trained detector: predictions, mAP and evaluations."""
