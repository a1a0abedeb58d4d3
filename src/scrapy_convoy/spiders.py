"""Spiders whose work comes from a Redis key or from a SQL table."""

from scrapy_convoy.scrapy_redis.redis_spiders import RedisCrawlSpider, RedisMixin, RedisSpider
from scrapy_convoy.sources.table import TableSpider

__all__ = ["RedisCrawlSpider", "RedisMixin", "RedisSpider", "TableSpider"]
