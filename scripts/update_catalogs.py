"""Bring each language's pages.po up to date with the console's templates.

python -m scripts.update_catalogs
"""

from pathlib import Path

from babel.messages.catalog import Catalog
from babel.messages.extract import extract_from_dir
from babel.messages.pofile import read_po, write_po

WEB = Path(__file__).parent.parent / "src/scrapy_convoy/web"


def marked_texts() -> Catalog:
    """All that the templates give to `_` and `ngettext`."""
    catalog = Catalog()
    found = extract_from_dir(
        WEB / "templates", [("*.html", "jinja2")], {"*.html": {"silent": "no"}}
    )
    for _, _, text, *_ in found:
        catalog.add(text)
    return catalog


def main() -> None:
    for path in WEB.glob("locale/*/pages.po"):
        with path.open("rb") as file:
            catalog = read_po(file)
        catalog.update(marked_texts(), no_fuzzy_matching=True, update_creation_date=False)
        with path.open("wb") as file:
            write_po(file, catalog, width=0, ignore_obsolete=True)


if __name__ == "__main__":
    main()
