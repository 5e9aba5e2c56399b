"""The square resize as a transform, and running other libraries' transforms on a sample."""
