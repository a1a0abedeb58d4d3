"""Crawl the PostgreSQL manual: an ordinary Scrapy spider, with nothing of Convoy in it.

Debian's postgresql-doc package holds the manual. Serve it, and crawl it with two workers:

    python -m http.server 8000 --bind 127.0.0.1 --directory /usr/share/doc/postgresql-doc-15/html
    convoy crawl examples/postgres_manual.py -w 2 -o manual.csv
"""

from urllib.parse import urldefrag, urlsplit

import scrapy


class PostgresManual(scrapy.Spider):
    name = "postgres_manual"
    site = "http://127.0.0.1:8000/"

    async def start(self):
        yield scrapy.Request(self.site.rstrip("/") + "/index.html")

    def parse(self, response):
        content = response.css("body > div:not(.navheader):not(.navfooter)")
        yield {
            "url": response.url,
            "title": response.css("title::text").get(),
            "sections": content.css("h2, h3").xpath("normalize-space()").getall(),
            "text": " ".join(content.xpath("normalize-space()").getall()),
        }
        # The manual's own links are all relative, so this never leaves the site.
        for link in {urldefrag(href).url for href in response.css("a::attr(href)").getall()}:
            if link.endswith(".html") and not urlsplit(link).netloc:
                yield response.follow(link)
