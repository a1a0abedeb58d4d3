"""Whether a run's items look like those of the healthy runs before it."""
