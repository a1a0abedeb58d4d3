"""Crawl a table of URLs, and mark each row once its item is stored.

    python examples/table.py https://example.com/a https://example.com/b
    convoy crawl examples/table.py --items sqlite:///shop.db -w 2
    convoy chunks

The first command adds rows to the table `urls` in shop.db. The items go to `titles` in the same
file. Another crawl takes only the rows that are new or that failed.
"""

import sqlite3
import sys
from contextlib import closing

from scrapy_convoy.spiders import TableSpider


class Titles(TableSpider):
    name = "titles"
    table = "urls"
    done_column = "done"

    def parse(self, response):
        yield {"url_id": response.meta["row"]["id"], "title": response.css("title::text").get()}


if __name__ == "__main__":
    with closing(sqlite3.connect("shop.db")) as database, database:
        database.execute(
            "CREATE TABLE IF NOT EXISTS urls (id INTEGER PRIMARY KEY, url TEXT, done INT DEFAULT 0)"
        )
        database.executemany("INSERT INTO urls (url) VALUES (?)", [[url] for url in sys.argv[1:]])
