"""The manual's links lead somewhere, and it names every command and config key."""

import re
from pathlib import Path

import pytest
import typer

from baton_launcher.cli.app import app
from baton_launcher.config.run_config import RunConfig
from scripts import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """Each relative one's file and anchor."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    assert [(file, at) for file, at in links(page) if not file.exists() or (at and at not in anchors(file))] == []


def test_the_readme_leads_to_every_page():
    assert {file for file, _ in links(PAGES[0])} >= {page.resolve() for page in PAGES[1:]}


def test_the_tables_of_keys_are_current_and_leave_out_no_section():
    assert reference.with_current_tables(REFERENCE) == REFERENCE, "run `make reference`"
    listed = {section for table in reference.TABLE.finditer(REFERENCE) for section in table[2].split()}
    assert listed == {".", *(name for name, field in RunConfig.model_fields.items() if reference.section_of(field))}


def test_every_command_is_in_the_reference():
    assert [
        name for name in typer.main.get_command(app).commands if not re.search(f"`(baton )?{name}", REFERENCE)
    ] == []
