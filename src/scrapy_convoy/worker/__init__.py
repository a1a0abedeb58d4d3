"""One Scrapy process's part in a run."""
