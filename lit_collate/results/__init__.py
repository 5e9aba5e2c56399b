"""Answers from a trained detector: predictions on photographs, pictures and evaluations."""
