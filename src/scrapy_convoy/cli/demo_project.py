"""The Scrapy project of `convoy demo`: its settings and its spider. It does not import Convoy."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from scrapy import Request, Spider
from scrapy.http import Response

BOT_NAME = "convoy_demo"
SPIDER_MODULES = [__name__]
CONCURRENT_REQUESTS_PER_DOMAIN = 8
DOWNLOAD_DELAY = 0
HTTPPROXY_ENABLED = False
LOG_LEVEL = "ERROR"
REMOTE_CONTROL_ENABLED = False
TELNETCONSOLE_ENABLED = False


class Products(Spider):
    name = "convoy_demo"
    allowed_domains = ["127.0.0.1"]
    site: str

    async def start(self) -> AsyncIterator[Request]:
        yield Request(f"{self.site}/products/1")

    def parse(self, response: Response) -> Iterator[Any]:
        yield {
            "url": response.url,
            "name": response.css("h1::text").get(),
            "cents": int(response.css(".price::attr(data-cents)").get("")),
        }
        yield from response.follow_all(response.css("a::attr(href)").getall())
