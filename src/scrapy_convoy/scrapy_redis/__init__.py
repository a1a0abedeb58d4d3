"""Support for projects that come from scrapy-redis. See docs/scrapy-redis.md."""
