"""What the executors in this process know how to run. Nothing here is ever started."""

import scrapy

import scrapy_convoy
from scrapy_convoy.spiders import TableSpider


class Tree(scrapy.Spider):
    name = "tree"


@scrapy_convoy.handler("count")
def count(shard, upto: int = 1):
    pass


class Rows(TableSpider):
    name = "rows"
    table = "urls"
