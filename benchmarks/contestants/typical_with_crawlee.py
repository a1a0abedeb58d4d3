"""The typical project's crawl in Crawlee, in memory. Writes the items to items.jsonl."""

import asyncio
import json
import os
import re
from pathlib import Path

from crawlee import ConcurrencySettings
from crawlee.crawlers import ParselCrawler
from crawlee.storage_clients import MemoryStorageClient

PAGE = re.compile(r".*\.html")


async def main():
    crawler = ParselCrawler(
        storage_client=MemoryStorageClient(),
        concurrency_settings=ConcurrencySettings(
            min_concurrency=32, desired_concurrency=32, max_concurrency=32
        ),
    )

    @crawler.router.default_handler
    async def parse(context):
        url, title = context.request.url, context.selector.css("title::text").get()
        await context.push_data({"url": url, "title": " ".join(title.split())})
        await context.enqueue_links(
            strategy="same-origin", include=[PAGE], user_data={"parent": url}
        )

    await crawler.run([f"{os.environ['SITE']}/index.html"])
    return (await crawler.get_data()).items


Path("items.jsonl").write_text("".join(f"{json.dumps(item)}\n" for item in asyncio.run(main())))
