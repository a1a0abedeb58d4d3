"""Spiders that hand objects from one callback to the next."""

from dataclasses import dataclass

import scrapy
from itemloaders.processors import Join, TakeFirst
from scrapy import Request
from scrapy.loader import ItemLoader

from .base import SITE, Case, field, product

TABS = ("stock", "reviews", "delivery")


def tab_url(number, tab):
    return f"{SITE}/tab?id={number}&name={tab}"


class Details(scrapy.Item):
    name = scrapy.Field()
    stock = scrapy.Field()
    reviews = scrapy.Field()
    delivery = scrapy.Field()


class TenProducts(Case):
    def parse(self, response):
        yield from response.follow_all(response.css("a.product")[:10], self.parse_product)


class SharedItemInMeta(TenProducts):
    """Three requests fill one item, and the last to come back yields it."""

    name = "shared_item_in_meta"
    # Requests that share a changing object need not commit one by one.
    done_before_kill = 1

    def parse_product(self, response):
        item = {"name": field(response, "name")}
        for tab in TABS:
            url = tab_url(field(response, "id"), tab)
            yield Request(url, self.parse_tab, meta={"item": item, "tab": tab})

    def parse_tab(self, response):
        item = response.meta["item"]
        item[response.meta["tab"]] = response.text
        if all(tab in item for tab in TABS):
            yield item


class SharedItemInArguments(TenProducts):
    name = "shared_item_in_arguments"
    done_before_kill = 1

    def parse_product(self, response):
        item = Details(name=field(response, "name"))
        for tab in TABS:
            url = tab_url(field(response, "id"), tab)
            yield Request(url, self.parse_tab, cb_kwargs={"item": item, "tab": tab})

    def parse_tab(self, response, item, tab):
        item[tab] = response.text
        if len(item) == len(item.fields):
            yield item


class Countdown(Case):
    """The pages of a category add to one list, and count down to the one that yields it."""

    name = "countdown"
    done_before_kill = 1

    def parse(self, response):
        for link in response.css("a.category"):
            yield response.follow(link, self.parse_category, meta={"of": link.css("::text").get()})

    def parse_category(self, response):
        links = response.css("a.product")
        meta = {"of": response.meta["of"], "prices": [], "left": [len(links)]}
        yield from response.follow_all(links, self.parse_product, meta=meta)

    def parse_product(self, response):
        prices, left = response.meta["prices"], response.meta["left"]
        prices.append(product(response)["price"])
        left[0] -= 1
        if not left[0]:
            yield {"category": response.meta["of"], "count": len(prices), "worth": sum(prices)}


class ReadOnlyDict(Case):
    name = "read_only_dict"
    spreads = True

    def parse(self, response):
        categories = response.css("a.category::text").getall()
        aisles = {category: number for number, category in enumerate(categories)}
        for link in response.css("a.product"):
            yield response.follow(link, self.parse_product, cb_kwargs={"aisles": aisles})

    def parse_product(self, response, aisles):
        item = product(response)
        yield item | {"aisle": aisles[item["category"]]}


class ItemAlongChain(TenProducts):
    name = "item_along_chain"

    def parse_product(self, response):
        item, number = Details(name=field(response, "name")), field(response, "id")
        meta = {"item": item, "number": number, "tabs": list(TABS)}
        yield Request(tab_url(number, TABS[0]), self.parse_tab, meta=meta)

    def parse_tab(self, response):
        meta = response.meta
        meta["item"][meta["tabs"].pop(0)] = response.text
        if meta["tabs"]:
            yield Request(tab_url(meta["number"], meta["tabs"][0]), self.parse_tab, meta=meta)
        else:
            yield meta["item"]


class DetailsLoader(ItemLoader):
    default_item_class = Details
    default_output_processor = TakeFirst()
    reviews_out = Join(", ")


class LoaderInMeta(Case):
    name = "loader_in_meta"
    # A loader holds a parsed page, so it may have to stay in the process that made it.
    done_before_kill = 1

    def parse(self, response):
        yield from response.follow_all(response.css("a.product")[:18], self.parse_product)

    def parse_product(self, response):
        loader = DetailsLoader(response=response)
        loader.add_css("name", "#name::text")
        loader.add_value("reviews", "unrated")
        url = tab_url(field(response, "id"), "reviews")
        yield Request(url, self.parse_reviews, meta={"loader": loader})

    def parse_reviews(self, response):
        loader = response.meta["loader"]
        loader.add_value("reviews", response.text)
        yield loader.load_item()


class Step:
    """Shaped like the page methods of a browser add-on."""

    def __init__(self, method, *arguments, **options):
        self.method, self.arguments, self.options = method, arguments, options

    def describe(self):
        return f"{self.method} {self.arguments} {self.options}"


@dataclass
class Origin:
    text: str
    position: int


class ObjectsInMeta(Case):
    name = "objects_in_meta"
    spreads = True

    def parse(self, response):
        for position, link in enumerate(response.css("a.product")):
            meta = {
                "steps": [Step("wait_for", "#name", timeout=position)],
                "origin": Origin(link.css("::text").get(), position),
            }
            yield response.follow(link, self.parse_product, meta=meta)

    def parse_product(self, response):
        origin, (step,) = response.meta["origin"], response.meta["steps"]
        yield {"name": origin.text, "position": origin.position, "step": step.describe()}


class PartsOfOneItem(TenProducts):
    """Each request holds the item, and also the part of it that it is to fill."""

    name = "parts_of_one_item"
    done_before_kill = 1

    def parse_product(self, response):
        item = {"name": field(response, "name"), "tabs": [{"tab": tab} for tab in TABS]}
        for part in item["tabs"]:
            url = tab_url(field(response, "id"), part["tab"])
            yield Request(url, self.parse_tab, cb_kwargs={"item": item, "part": part})

    def parse_tab(self, response, item, part):
        part["text"] = response.text
        if all("text" in each for each in item["tabs"]):
            yield item


class ItemsKeptOnTheSpider(TenProducts):
    """Requests fill items that are in the spider's list, which shifts as they are taken out."""

    name = "items_kept_on_the_spider"
    done_before_kill = 1
    open_items = []

    def parse_product(self, response):
        self.open_items.append(item := {"name": field(response, "name")})
        for tab in TABS:
            url = tab_url(field(response, "id"), tab)
            yield Request(url, self.parse_tab, meta={"item": item, "tab": tab})

    def parse_tab(self, response):
        response.meta["item"][response.meta["tab"]] = response.text
        for item in [each for each in self.open_items if len(each) > len(TABS)]:
            self.open_items.remove(item)
            yield item
