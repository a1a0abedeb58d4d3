"""The decorator that makes a plain function a job's target. It imports no large library."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

MARK = "_convoy_handler"
"""The attribute of a decorated function that holds its handler name."""


def handler(name: str) -> Callable[[Function], Function]:
    """Let jobs run the function under `name`.

    Its parameters are filled by name. `params` gets all the job's arguments as a dict, `shard` an
    (index, total) pair, `logger` a logger for the run's log and `settings` the project's settings.
    Any other gets the job's argument of that name, converted to its annotation. It fails by
    raising. Text that it returns is kept as the run's summary.
    """
    if not isinstance(name, str) or not name:
        raise TypeError('A handler needs a name: write @scrapy_convoy.handler("name").')

    def mark(function: Function) -> Function:
        setattr(function, MARK, name)
        return function

    return mark
