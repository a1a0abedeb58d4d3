import re

import pytest
from msgspec.structs import fields
from scrapy.settings import Settings

from scrapy_convoy.errors import UsageError
from scrapy_convoy.masking import mask
from scrapy_convoy.settings import Config
from tests.support.docs import ROOT


def test_the_command_line_beats_the_environment_which_beats_the_project(monkeypatch):
    settings = Settings({"CONVOY_BATCH": 1, "CONVOY_LEASE": 1, "CONVOY_RUN": "project"})
    settings.set("CONVOY_BATCH", "3", "cmdline")
    monkeypatch.setenv("CONVOY_BATCH", "2")
    monkeypatch.setenv("CONVOY_LEASE", "2")
    monkeypatch.setenv("CONVOY_TABLES", '{"*": {"key": ["url"]}}')
    config = Config.from_settings(settings)
    assert (config.batch, config.lease, config.run) == (3, 2, "project")
    assert config.tables["*"].key == ["url"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CONVOY_BATCH", "many"),
        ("CONVOY_LEASE", 0),
        ("CONVOY_STOER", "redis://host"),
        ("CONVOY_MAX_FAILED", 10),
        ("CONVOY_LIMITS", "host"),
        ("CONVOY_TABLES", {"*": {"tabel": "x"}}),
        ("CONVOY_STORE", "mongodb://me:hunter2@host/db"),
        ("CONVOY_ITEMS", "mysql:me:hunter2@host/db"),
    ],
)
def test_a_bad_setting_is_named_and_its_password_is_not(name, value):
    with pytest.raises(UsageError, match=name) as error:
        Config.from_settings(Settings({name: value}))
    assert "hunter2" not in str(error.value)


def test_every_setting_is_documented():
    documented = set(
        re.findall(r"^\| `CONVOY_(\w+)`", (ROOT / "docs/settings.md").read_text(), re.M)
    )
    assert {field.name.upper() for field in fields(Config)} - documented == {"HOME"}


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:hunter2@host/db",
        "mysql+pymysql://me:hun@te/r2#?@host/db",
        "redis://:hunter2@host:6379",
        "redis+sentinel://:hunter2@a:1,b:2/main",
        "http://me:hunter2@proxy:8080",
        "postgresql://host/db?user=me&password=hunter2",
    ],
)
def test_passwords_are_masked(url):
    shown = mask(f"Cannot reach {url} now")
    assert not re.search("hun|r2", shown)
    assert shown.endswith(" now")


def test_urls_without_a_password_are_left_alone():
    text = "http://host:8080/people/@me redis://host:6379/0 mailto:me@host"
    assert mask(text) == text
