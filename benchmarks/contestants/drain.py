"""A real worker that joins a prepared run, does some of its work, and prints its peak memory."""

import re
from pathlib import Path

import scrapy


class Drain(scrapy.Spider):
    name = "drain"
    left = 2000

    def parse(self, response):
        yield {"url": response.url}
        self.left -= 1
        if not self.left:
            raise scrapy.exceptions.CloseSpider("shutdown")

    def closed(self, reason):
        print("PEAK", re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
