import re
import subprocess
import sys

from tests.support.docs import ROOT

SOURCE = ROOT / "src/scrapy_convoy"
PAGE = (ROOT / "docs/architecture.md").read_text()


def test_every_file_and_function_that_the_page_names_exists():
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.lua))`", PAGE)
    assert [
        path for path in paths if not ((SOURCE / path).exists() or (ROOT / path).exists())
    ] == []
    owners = re.findall(r"^\| .* \| `(\S+\.py)` \| (`.*`) \|$", PAGE, re.MULTILINE)
    assert paths and owners
    for file, names in owners:
        for name in re.findall(r"`(\w+)`", names):
            assert re.search(rf"(def|class) {name}\b", (SOURCE / file).read_text()), (file, name)


def test_the_command_line_loads_no_large_library_to_show_its_help():
    code = "import sys, scrapy_convoy.cli as cli; cli.create_app(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert {"scrapy", "sqlalchemy", "redis", "fastapi"} & set(loaded.stdout.split()) == set()
