"""A typical project: a CrawlSpider, with a spider middleware and a pipeline of its own."""

import os

import scrapy
from scrapy.exceptions import DropItem
from scrapy.linkextractors import LinkExtractor
from scrapy.spiders import CrawlSpider, Rule


class NoteParent:
    def __init__(self, stats):
        self.stats = stats

    @classmethod
    def from_crawler(cls, crawler):
        return cls(crawler.stats)

    async def process_spider_output(self, response, result):
        async for output in result:
            if isinstance(output, scrapy.Request):
                output.meta["parent"] = response.url
                self.stats.inc_value("middleware/requests")
            yield output


class TidyTitle:
    def process_item(self, item):
        if not item["title"]:
            raise DropItem("The page has no title")
        item["title"] = " ".join(item["title"].split())
        return item


class Manual(CrawlSpider):
    name = "pages"
    allowed_domains = ["127.0.0.1"]
    rules = [Rule(LinkExtractor(allow=r"\.html"), callback="parse_page", follow=True)]

    async def start(self):
        # Unlike one from `start_urls`, this request makes later links to its page duplicates.
        yield scrapy.Request(f"{os.environ['SITE']}/index.html")

    def parse_start_url(self, response):
        return self.parse_page(response)

    def parse_page(self, response):
        yield {"url": response.url, "title": response.css("title::text").get()}
