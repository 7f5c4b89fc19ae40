"""The manual's pages, sections and code examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "resources" / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.iterdir())]


def read_sections(page):
    """Return the text under each first- and second-level heading of `page`, by heading."""
    title_section, *sections = page.read_text("utf-8").removeprefix("# ").split("\n## ")
    return dict(section.split("\n", 1) for section in (title_section, *sections))


def find_code_blocks(text, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def read_example(page_name, heading, language="python"):
    """Return the only code block in `language` under `heading`."""
    (code,) = find_code_blocks(read_sections(DOCS / page_name)[heading], language)
    return code
