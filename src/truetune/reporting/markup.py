"""The one way by which text reaches the page."""

import html

from truetune.console import printable


def escaped(text: str) -> str:
    """Safe as content or in a quoted attribute. Control codes are written out, to be seen."""
    return html.escape(printable(text.replace("\r\n", "\n")))
