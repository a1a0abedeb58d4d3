"""Writing a project's FEEDS from the run's feed log. See docs/feeds.md."""
