"""Spiders that keep no state, on Scrapy's own base classes and ways to fetch."""

from scrapy import Request
from scrapy.linkextractors import LinkExtractor
from scrapy.spidermiddlewares.httperror import HttpError
from scrapy.spiders import CrawlSpider, CSVFeedSpider, Rule, SitemapSpider, XMLFeedSpider

from .base import SITE, Case, Products, field, product


class Rules(Case, CrawlSpider):
    name = "rules"
    spreads = True
    rules = (
        Rule(LinkExtractor(restrict_css="a.category")),
        Rule(LinkExtractor(allow=r"/product\?.*via="), callback="parse_product"),
    )

    def parse_product(self, response):
        yield product(response) | {"link": response.meta["link_text"]}


class Sitemap(Case, SitemapSpider):
    name = "sitemap"
    spreads = True
    sitemap_urls = [f"{SITE}/sitemap.xml"]
    sitemap_rules = [("/product", "parse_product")]

    def parse_product(self, response):
        yield product(response)


class XmlFeed(Case, XMLFeedSpider):
    name = "xml_feed"
    start_urls = [f"{SITE}/feed.xml?page={page}" for page in range(1, 33)]
    itertag = "entry"

    def parse_node(self, response, node):
        return {"number": int(node.attrib["id"]), "name": node.xpath("name/text()").get()}


class CsvFeed(Case, CSVFeedSpider):
    name = "csv_feed"
    start_urls = [f"{SITE}/feed.csv?page={page}" for page in range(1, 33)]
    delimiter = ";"

    def parse_row(self, response, row):
        return {"number": int(row["id"]), "name": row["name"]}


class Errbacks(Case):
    name = "errbacks"
    custom_settings = {"RETRY_TIMES": 1}

    def parse(self, response):
        for number in range(40):
            url = f"{SITE}/shaky?id={number}"
            yield Request(url, self.found, errback=self.missed, cb_kwargs={"number": number})

    def found(self, response, number):
        yield {"number": number, "stock": response.text}

    def missed(self, failure):
        status = failure.value.response.status if failure.check(HttpError) else "no answer"
        yield {"number": failure.request.cb_kwargs["number"], "stock": f"unknown: {status}"}


class InlineDownload(Products):
    name = "inline_download"
    # Half of the site's answers belong to no request in the queue.
    done_before_kill = 5

    def parse(self, response):
        yield from response.follow_all(response.css("a.product")[:20], self.parse_product)

    async def parse_product(self, response):
        request = Request(f"{SITE}/tab?id={field(response, 'id')}&name=stock")
        stock = await self.crawler.engine.download_async(request)
        yield product(response) | {"stock": stock.text}


class OnlyStartRequests(Products):
    name = "only_start_requests"
    start_urls = []
    # Recent versions of Scrapy no longer call start_requests().
    plain_twin = "start_from_start_requests"

    def start_requests(self):
        for number in range(36):
            yield Request(f"{SITE}/product?id={number}", self.parse_product)


class StartFromStartRequests(OnlyStartRequests):
    """Has both methods, as a spider for old and new versions of Scrapy does."""

    name = "start_from_start_requests"

    async def start(self):
        for request in self.start_requests():
            yield request
