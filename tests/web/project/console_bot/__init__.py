"""What the console's tests offer as spiders and handlers. None of them is run."""

import scrapy

import scrapy_convoy
from scrapy_convoy.spiders import RedisSpider, TableSpider


class Books(scrapy.Spider):
    name = "books"
    category = "all"
    selectors = {"title": "h1"}

    def parse_book(self, response):
        yield {}


class Anywhere(scrapy.Spider):
    name = "anywhere"

    def __init__(self, start_urls="", **arguments):
        super().__init__(**arguments)
        self.start_urls = start_urls.split(",")


class Rows(TableSpider):
    name = "rows"
    table = "urls"


class Pushed(RedisSpider):
    name = "pushed"


@scrapy_convoy.handler("echo")
def echo(params):
    return str(params)
