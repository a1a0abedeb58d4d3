"""Spiders whose state is in a pipeline, a middleware or an extension."""

import json
import sqlite3
from collections import defaultdict
from pathlib import Path

from itemadapter import ItemAdapter
from scrapy import Request, signals
from scrapy.exceptions import DropItem
from scrapy.utils.request import fingerprint

from .base import OWN_DATABASE, OWN_FILE, SITE, Case, Categories, Products, product


class DropsDuplicates:
    """The duplicates filter that Scrapy's documentation describes."""

    def __init__(self):
        self.names_seen = set()

    def process_item(self, item):
        name = ItemAdapter(item)["name"]
        if name in self.names_seen:
            raise DropItem(f"Already seen: {name}")
        self.names_seen.add(name)
        return item


class DuplicatesPipeline(Categories):
    name = "duplicates_pipeline"
    custom_settings = {"ITEM_PIPELINES": {DropsDuplicates: 100}}


class InsertsBatches:
    def open_spider(self):
        self.database = sqlite3.connect(OWN_DATABASE, timeout=60)
        self.database.execute("CREATE TABLE IF NOT EXISTS products (name, price)")
        self.rows = []

    def process_item(self, item):
        self.rows.append((item["name"], item["price"]))
        if len(self.rows) >= 30:
            self.flush()
        return item

    def close_spider(self):
        self.flush()
        self.database.close()

    def flush(self):
        with self.database:
            self.database.executemany("INSERT INTO products VALUES (?, ?)", self.rows)
        self.rows = []


class BatchToTable(Products):
    name = "batch_to_table"
    custom_settings = {"ITEM_PIPELINES": {InsertsBatches: 100}}
    own_output_after_kill = "repeats"


class AppendsBatches:
    batch = []

    def process_item(self, item):
        self.batch.append(item)
        if len(self.batch) == 9:
            self.flush()
        return item

    def close_spider(self):
        self.flush()

    def flush(self):
        with Path(OWN_FILE).open("a") as file:
            file.writelines(json.dumps(item, sort_keys=True) + "\n" for item in self.batch)
        self.batch.clear()


class BatchToFile(Categories):
    name = "batch_to_file"
    custom_settings = {"ITEM_PIPELINES": {DropsDuplicates: 100, AppendsBatches: 200}}
    own_output_after_kill = "repeats"


class WritesFile:
    """Empties its file as it starts, so a killed run has to start over."""

    def open_spider(self):
        self.file = Path(OWN_FILE).open("w")  # noqa: SIM115

    def process_item(self, item):
        self.file.write(json.dumps(item, sort_keys=True) + "\n")
        return item

    def close_spider(self):
        self.file.close()


class TruncatedFile(Products):
    name = "truncated_file"
    custom_settings = {"ITEM_PIPELINES": {WritesFile: 100}}


class NumbersItems:
    def __init__(self):
        self.last = defaultdict(int)

    def process_item(self, item):
        self.last[item["category"]] += 1
        item["number"] = self.last[item["category"]]
        return item


class NumberedItems(Categories):
    name = "numbered_items"
    custom_settings = {"ITEM_PIPELINES": {NumbersItems: 100}}

    def parse_product(self, response):
        # Which product gets which number depends on the order, so the item names none.
        yield {"category": product(response)["category"]}


class LimitsPages:
    """A spider middleware that lets only so many requests through."""

    def __init__(self):
        self.allowed = 34

    def process_spider_output(self, response, result):
        yield from filter(self.admits, result)

    async def process_spider_output_async(self, response, result):
        async for output in result:
            if self.admits(output):
                yield output

    def admits(self, output):
        if not isinstance(output, Request):
            return True
        self.allowed -= 1
        return self.allowed >= 0


class MiddlewareBudget(Case):
    name = "middleware_budget"
    custom_settings = {"SPIDER_MIDDLEWARES": {LimitsPages: 500}}
    start_urls = [f"{SITE}/product?id=0"]

    def parse(self, response, number=0):
        yield product(response)
        if number < 63:
            yield Request(f"{SITE}/product?id={number + 1}", cb_kwargs={"number": number + 1})


class ListsScraped:
    """An extension that collects what the signals tell it, and writes a report."""

    def __init__(self):
        self.names = []

    @classmethod
    def from_crawler(cls, crawler):
        extension = cls()
        crawler.signals.connect(extension.scraped, signals.item_scraped)
        crawler.signals.connect(extension.closed, signals.spider_closed)
        return extension

    def scraped(self, item):
        self.names.append(item["name"])

    def closed(self):
        Path(OWN_FILE).write_text("\n".join(self.names))


class ExtensionReport(Categories):
    name = "extension_report"
    custom_settings = {"EXTENSIONS": {ListsScraped: 100}}


class TellsReferersApart:
    """Scrapy sets the Referer only after the callback has yielded the request."""

    def fingerprint(self, request):
        return fingerprint(request, include_headers=["Referer"])


class OwnFingerprinter(Categories):
    name = "own_fingerprinter"
    custom_settings = {"REQUEST_FINGERPRINTER_CLASS": TellsReferersApart}

    def parse_category(self, response):
        for path in response.css("a.product::attr(href)").getall():
            yield response.follow(path.partition("&")[0], self.parse_product)
