"""A trial's faults and its site's answers in one log, by the clock that the workers' logs use."""

import time
from datetime import datetime


class Timeline:
    def __init__(self, site):
        self._site = site
        self._notes = []

    def note(self, text):
        self._notes.append((time.monotonic(), f"== {text}"))

    def write(self, path):
        lines = self._notes + [(visit.start, _describe(visit)) for visit in self._site.visits]
        offset = time.time() - time.monotonic()
        with path.open("w") as log:
            for when, text in sorted(lines):
                print(f"{datetime.fromtimestamp(when + offset):%H:%M:%S.%f} {text}", file=log)


def _describe(visit):
    page, headers = visit.answer, visit.headers
    asked = f"{headers.get('User-Agent')} {visit.path} {visit.query} {headers.get('Cookie', '')}"
    if page is None or page.gate or page.reset:
        return f"{asked}: no answer"
    return f"{asked}: {page.status} {page.headers.get('Location') or page.body[:40]}"
