"""The sample, the batch and their record; boxes, fields, classes and geometry."""
