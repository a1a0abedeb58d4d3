"""What a spider and its project's components keep in their attributes while they crawl."""
