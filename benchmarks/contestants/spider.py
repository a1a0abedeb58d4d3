"""The spider that plain Scrapy, scrapy-redis and Convoy all run."""

import os

import scrapy

SITE, SEEDS = os.environ["SITE"], int(os.environ["SEEDS"])


class Pages(scrapy.Spider):
    name = "pages"
    allowed_domains = ["127.0.0.1"]

    async def start(self):
        for number in range(SEEDS):
            yield scrapy.Request(f"{SITE}/{number}.html")

    def parse(self, response):
        yield {"url": response.url, "title": response.css("title::text").get()}
        for link in response.css("a::attr(href)").getall():
            yield response.follow(link)
