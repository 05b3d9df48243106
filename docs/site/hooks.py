"""Lay the site out as the repository is, so that one link works in both."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]


def on_files(files, config):
    """Keep the theme's files, and add the pages with whatever they link to."""
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
    pages = [page.relative_to(ROOT).as_posix() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))]
    linked = {
        posixpath.normpath(posixpath.join(posixpath.dirname(page), target))
        for page in pages
        for target in re.findall(r"\]\(([^)#:]+)[)#]", (ROOT / page).read_text("utf-8"))
    }
    for path in sorted({*pages, *linked, *config.extra_css}):
        if (ROOT / path).is_file():  # MkDocs reports the others
            files.append(File(path, str(ROOT), config.site_dir, config.use_directory_urls))
    return files
