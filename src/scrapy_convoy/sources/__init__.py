"""Work that does not come from `start()`: pushed messages and the rows of a table."""

from scrapy.settings import BaseSettings
from scrapy.utils.misc import load_object


class NeedsConvoy:
    """Enables the add-on. Without it, such a spider would fetch nothing and report success."""

    @classmethod
    def update_settings(cls, settings: BaseSettings) -> None:
        super().update_settings(settings)  # type: ignore[misc]
        addon = load_object("scrapy_convoy.Addon")
        settings.setdefault_in_component_priority_dict("ADDONS", addon, 100)
        # Raise the priority, or `scrapy crawl` would restore the project's value.
        settings.set("ADDONS", settings.getdict("ADDONS"), "spider")
