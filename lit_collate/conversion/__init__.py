"""Write datasets and predictions in a file format."""
