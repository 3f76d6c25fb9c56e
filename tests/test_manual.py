"""The manual builds into a site, and each of its links leads somewhere."""

import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def build(source, output, builder):
    options = ["-W", "--keep-going", "-q", "-b", builder, "-c", CHECKOUT / "docs", source, output]
    return subprocess.run([sys.executable, "-m", "sphinx", *options], capture_output=True, text=True, check=False)


def test_the_manual_builds_without_a_warning(tmp_path):
    done = build(CHECKOUT, tmp_path, "html")
    assert (done.returncode, done.stderr) == (0, "")
    assert 'href="docs/glossary.html"' in (tmp_path / "README.html").read_text()


def test_a_broken_link_or_a_page_that_the_readme_lacks_fails_the_build(tmp_path):
    (source := tmp_path / "source/docs").mkdir(parents=True)
    (source / "page.md").write_text("# Page\n")
    shutil.copy(source / "page.md", source / "unlisted.md")
    links = "| [Page](docs/page.md) |\n\n[a](docs/page.md#no-heading) [b](docs/no_page.md) [c](no_example.py)\n"
    (source.parent / "README.md").write_text(f"# Start\n\n{links}")
    done = build(source.parent, tmp_path / "site", "dummy")
    assert done.returncode and all(word in done.stderr for word in ("no-heading", "no_page", "no_example", "unlisted"))
