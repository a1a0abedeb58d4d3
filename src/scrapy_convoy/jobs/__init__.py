"""Jobs, their schedules and their launches, kept in the store."""
