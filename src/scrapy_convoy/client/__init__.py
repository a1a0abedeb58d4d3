"""Starting crawls and jobs from another Python program, and reading their status and items."""

from scrapy_convoy.client.connection import Client
from scrapy_convoy.client.executions import Execution, NotSucceeded, Result
from scrapy_convoy.runs.status import Status

__all__ = ["Client", "Execution", "NotSucceeded", "Result", "Status"]
