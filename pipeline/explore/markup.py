"""The few HTML elements, and the few ways with text, that pictures are made of.

Styles are inline, since an untrusted notebook drops style sheets. Text takes the page's colour,
and tints are translucent, so one picture suits light and dark themes.
"""

from collections.abc import Iterable
from html import escape

MONO = "font-family:Menlo,Consolas,monospace;font-size:12px"
WRAP = "white-space:pre-wrap;overflow-wrap:anywhere"
FAINT = "opacity:0.68"
RGB = {
    "grey": "128,128,128",
    "blue": "56,132,244",
    "green": "38,166,91",
    "amber": "230,155,20",
    "red": "235,72,66",
    "purple": "156,102,238",
}
OUTCOME_COLOURS = {
    "passed": "grey",
    "edited": "blue",
    "answered": "green",
    "retried": "amber",
    "paused": "purple",
    "refused": "red",
    "failed": "red",
    "crashed": "red",
    "cancelled": "amber",
}


class Html(str):
    """Markup. Any other string that goes into an element is escaped."""

    __slots__ = ()


def element(name: str, style: str, *children: str, **attributes: str) -> Html:
    """An element round its children."""
    attributes = {"style": style, **attributes} if style else attributes
    listed = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    inner = "".join(it if isinstance(it, Html) else escape(printable(it)) for it in children)
    return Html(f"<{name}{listed}>{inner}</{name}>")


def div(style: str, *children: str) -> Html:
    """A block."""
    return element("div", style, *children)


def span(style: str, *children: str) -> Html:
    """A run of text."""
    return element("span", style, *children)


def bold(text: str) -> Html:
    """A heading's word."""
    return element("b", "", text)


def table(rows: Iterable[tuple[str, str]]) -> Html:
    """Labelled values. It is no <table>, which notebooks stripe and align in their own way."""
    label = f"display:table-cell;padding-right:12px;white-space:nowrap;{FAINT}"
    cells = ((div(label, key), div(f"display:table-cell;{WRAP}", it)) for key, it in rows)
    return div("display:table", *(div("display:table-row", *pair) for pair in cells))


def fold(summary: str, *children: str, style: str = "", is_open: bool = False) -> Html:
    """A line that opens to show more."""
    head = element("summary", f"cursor:pointer;display:list-item;{style}", summary)
    return element("details", "", head, *children, **({"open": ""} if is_open else {}))


def tint(colour: str, strength: float) -> str:
    """One of the `RGB` colours, from clear at 0 to solid at 1."""
    return f"rgba({RGB[colour]},{strength})"


def badge(text: str, colour: str) -> Html:
    """A word on a tinted ground."""
    shape = "padding:1px 7px;border-radius:9px;font-size:11px;white-space:nowrap"
    return span(f"{shape};background-color:{tint(colour, 0.26)}", text)


def picture(*children: str) -> Html:
    """The outermost element. Its classes keep MathJax from typesetting what is between dollars."""
    style = "font-family:system-ui,sans-serif;font-size:13px;line-height:1.6;max-width:920px"
    return element("div", style, *children, **{"class": "tex2jax_ignore mathjax_ignore"})


def page(title: str, body: str) -> str:
    """A whole document, which may load nothing and run nothing."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="color-scheme" content="light dark">'
        '<meta name="viewport" content="width=device-width">'
        f'<title>{escape(title)}</title><body style="margin:24px">{body}</body></html>\n'
    )


_UNSAFE = [*range(9), *range(11, 32), *range(127, 160), *range(0xD800, 0xE000)]
_BIDI = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _UNSAFE + _BIDI}


def printable(text: str) -> str:
    """The text with control codes spelled out, so that it cannot steer a terminal or a page."""
    return text.translate(_ESCAPES)


def indented(lines: Iterable[str]) -> list[str]:
    """The lines one step in. What follows a break inside one goes further, so it can pass for no
    line of the picture's own."""
    return [f"  {it}" for line in lines for it in line.replace("\n", "\n  ").split("\n")]
