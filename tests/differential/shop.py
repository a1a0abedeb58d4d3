"""The site that every spider crawls. An answer depends only on its request."""

import json
from http.cookies import SimpleCookie
from urllib.parse import parse_qsl

from tests.support.site import Page

PRODUCTS = range(64)
CATEGORIES = ["books", "games", "lamps", "tools"]
LAST_PAGE = 32
PRODUCTS_PER_TOKEN = 22


def answer(visit):
    """Every path is directly under "/", so that one route of the site serves them all."""
    route = ROUTES.get(visit.path)
    return route(visit, **dict(parse_qsl(visit.query))) if route else Page(status=404)


def product(number):
    number = int(number)
    return {
        "id": number,
        "name": f"Product {number}",
        "price": 100 + number * 37 % 90,
        "category": CATEGORIES[number % len(CATEGORIES)],
    }


def on_page(page):
    return PRODUCTS[(int(page) - 1) * 2 : int(page) * 2]


def cookies(visit):
    jar = SimpleCookie(visit.headers.get("Cookie", ""))
    return {name: jar[name].value for name in sorted(jar)}


def document(*parts, **options):
    return Page(f"<html><body>{''.join(parts)}</body></html>", **options)


def link(kind, url, text="more"):
    return f'<a class="{kind}" href="{url}">{text}</a>'


def product_links(numbers, suffix=""):
    return "".join(link("product", f"/product?id={n}{suffix}", f"Product {n}") for n in numbers)


def data(value):
    return Page(json.dumps(value), headers={"Content-Type": "application/json"})


def xml(text):
    return Page(f'<?xml version="1.0"?>{text}', headers={"Content-Type": "text/xml"})


def home(visit):
    categories = (link("category", f"/category?name={name}", name) for name in CATEGORIES)
    return document(product_links(PRODUCTS), *categories)


def category(visit, name):
    """Its own first ten products, and four offers that every category links under its own URL."""
    own = [n for n in PRODUCTS[4:44] if product(n)["category"] == name]
    return document(product_links([*PRODUCTS[:4], *own], f"&via={name}"))


def listing(visit, page):
    more = link("next", f"/list?page={int(page) + 1}") if int(page) < LAST_PAGE else ""
    return document(product_links(on_page(page)), more)


def product_page(visit, id, via=""):
    fields = product(id) | {"cookies": " ".join(cookies(visit).values())}
    return document(*(f'<p id="{name}">{value}</p>' for name, value in fields.items()))


def tab(visit, id, name):
    return Page(f"{name} of {id}")


def api(visit, offset, limit):
    numbers = PRODUCTS[int(offset) : int(offset) + int(limit)]
    return data({"total": len(PRODUCTS), "products": [product(n) for n in numbers]})


def search(visit):
    return api(visit, **json.loads(visit.body))


def shaky(visit, id):
    return Page(status={3: 404, 6: 503}.get(int(id) % 8, 200), body=f"stock of {id}")


def login(visit):
    if visit.method == "GET":
        form = '<input type="hidden" name="csrf" value="c5"><input name="user">'
        return document(f'<form method="post">{form}</form>', headers={"Set-Cookie": "csrf=c5"})
    form = dict(parse_qsl(visit.body.decode()))
    if form.get("csrf") != cookies(visit).get("csrf", "missing"):
        return Page(status=403)
    return Page(status=302, headers={"Location": "/", "Set-Cookie": f"user={form['user']}"})


def region(visit, name):
    return Page(headers={"Set-Cookie": f"region={name}"})


def token(visit):
    return data({"token": "key-0"})


def token_number(visit):
    number = visit.headers.get("Authorization", "").removeprefix("key-")
    return int(number) if number.isdigit() else -1


def refresh(visit):
    """Only the holder of a token gets the next one."""
    number = token_number(visit)
    return data({"token": f"key-{number + 1}"}) if number >= 0 else Page(status=403)


def private(visit, id):
    """Later products need later tokens, which is an expiry that needs no clock."""
    if token_number(visit) < int(id) // PRODUCTS_PER_TOKEN:
        return Page(status=401)
    return data(product(id))


def sitemap(visit, part=None):
    root = f"http://{visit.headers['Host']}"
    if part is None:
        parts = (f"<sitemap><loc>{root}/sitemap.xml?part={n}</loc></sitemap>" for n in range(2))
        return xml(f"<sitemapindex>{''.join(parts)}</sitemapindex>")
    urls = (f"<url><loc>{root}/product?id={n}</loc></url>" for n in PRODUCTS[int(part) :: 2])
    return xml(f"<urlset>{''.join(urls)}</urlset>")


def xml_feed(visit, page):
    entry = '<entry id="{id}"><name>{name}</name></entry>'
    return xml(f"<feed>{''.join(entry.format(**product(n)) for n in on_page(page))}</feed>")


def csv_feed(visit, page):
    rows = ("{id};{name}\n".format(**product(n)) for n in on_page(page))
    return Page("id;name\n" + "".join(rows), headers={"Content-Type": "text/csv"})


ROUTES = {
    "/": home,
    "/category": category,
    "/list": listing,
    "/product": product_page,
    "/tab": tab,
    "/api": api,
    "/search": search,
    "/shaky": shaky,
    "/login": login,
    "/region": region,
    "/token": token,
    "/refresh": refresh,
    "/private": private,
    "/sitemap.xml": sitemap,
    "/feed.xml": xml_feed,
    "/feed.csv": csv_feed,
}
