"""HTML as Markdown. Slow to import and to run, so both are done in a thread."""

import re
from contextlib import suppress
from urllib.parse import urljoin

from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from agentstream.runtime.offload import checkpoint

_UNSEEN = ("script", "style", "template", "svg", "iframe")


class _Soup(BeautifulSoup):
    def pushTag(self, tag: Tag) -> None:
        checkpoint()  # Parsing a large page takes seconds, which a cancelled call should not go on spending.
        super().pushTag(tag)


def declared_charset(html: bytes) -> str | None:
    return EncodingDetector.find_declared_encoding(html, is_html=True)


def to_markdown(html: str, url: str) -> str:
    html = re.sub(r"<\?[^<>]*>", "", html)  # An XML declaration would be taken for text.
    # The leading tag keeps Beautiful Soup from warning about input that looks like XML, a URL or a file name.
    soup = _Soup(f"<html>{html}", "html.parser")
    for element in soup.find_all(_UNSEEN):
        element.clear()
    base = soup.find("base", href=True)
    with suppress(ValueError):
        url = urljoin(url, str(base["href"])) if base else url
    for name, attribute in (("a", "href"), ("img", "src")):
        for element in soup.find_all(name):
            if target := str(element.get(attribute, "")).strip():
                with suppress(ValueError):
                    element[attribute] = "" if target.startswith(("data:", "javascript:")) else urljoin(url, target)
    if title := soup.find("title"):
        title.name = "h1"
    converter = MarkdownConverter(heading_style="ATX", bullets="-", escape_underscores=False, escape_asterisks=False)
    try:
        return converter.convert_soup(soup).strip()
    except RecursionError:  # Hundreds of unclosed tags.
        return soup.get_text("\n", strip=True)
