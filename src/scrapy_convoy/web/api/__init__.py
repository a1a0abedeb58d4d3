"""The JSON API. The routes' names and docstrings appear in the OpenAPI document."""

# Each adds its routes, and the document lists them in this order.
from scrapy_convoy.web.api import runs, jobs, versions  # isort: skip
from scrapy_convoy.web.routing import api

__all__ = ["api", "jobs", "runs", "versions"]
