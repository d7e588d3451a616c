"""Running a model on observations."""
