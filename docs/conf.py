"""Sphinx's settings for the manual: sphinx-build -W -c docs . build/manual"""

import re

project = "slurmkit"
extensions = ["myst_parser"]
html_theme = "furo"
html_show_copyright = False
root_doc = "README"
include_patterns = ["*.md", "docs/*.md"]
myst_heading_anchors = 4
suppress_warnings = ["misc.highlighting_failure"]  # the examples leave parts out


def add_contents(_app, page, source):
    """The README's table of pages is the manual's contents, so a page that it lacks is an error."""
    if page == root_doc:
        pages = re.findall(r"^\| \[.*?\]\((.*?)\.md\) \|", source[0], re.M)
        source[0] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(pages) + "\n```\n"


def setup(app):
    app.connect("source-read", add_contents)
