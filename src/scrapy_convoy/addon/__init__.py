"""Building a worker inside a Scrapy process."""

from scrapy_convoy.addon.components import Addon, Scheduler, prepare
from scrapy_convoy.addon.plan import Plan

__all__ = ["Addon", "Plan", "Scheduler", "prepare"]
