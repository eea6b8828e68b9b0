"""Running a recipe into a folder."""
