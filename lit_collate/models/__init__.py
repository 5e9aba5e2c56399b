"""Detectors, and how to drive any model that has torchvision's detection interface."""
