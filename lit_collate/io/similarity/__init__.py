"""Find the images that are copies of each other, or that show the same scene."""
