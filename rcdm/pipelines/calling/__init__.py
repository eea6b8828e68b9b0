"""Running a pipeline, and asking its network questions."""
