"""The findings as one page, which loads nothing and runs no script."""

from typing import Any, List, Sequence, Union
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from hvd_tf._report import text
from hvd_tf._report.analysis import Findings

_WAITING, _MOVING, _OTHER = "#d9822b", "#1f5fa8", "#8a94a0"
_MOST_DOTS = 3000
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2127; max-width: 56em; margin: 2em auto;
  padding: 0 1em }
p, h1, .name { overflow-wrap: anywhere } p { margin: .3em 0 } h2 { margin: 1.5em 0 .3em }
table { width: 100%; border-collapse: collapse }
td, th { padding: .15em .6em .15em 0; text-align: right; white-space: nowrap }
.name { text-align: left; white-space: normal }
.bar { width: 45% } .bar div { display: flex; height: 1em; background: #edf0f3 }
svg { width: 100% } svg text { font-size: 12px; fill: #5f6b7c }
"""

Content = Union[Element, str]


def render(found: Findings, title: str) -> str:
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _tag("title", "hvd_tf report"),
        _tag("style", _STYLE),
    )
    ranks = [
        _row(f"Rank {rank}", [f"{wait:.0%}", f"{move:.0%}"], wait, move)
        for rank, (wait, move) in text.shown_ranks(found)
    ]
    most = found.tensors[0].moving or 1
    tensors = [
        _row(name, [f"{calls:,}", text.size(size), text.duration(moving)], 0, moving / most)
        for moving, name, calls, size in found.tensors[: 2 * text.SHOWN]
    ]
    shares = [_legend(_WAITING, "Waiting for peers"), _legend(_MOVING, "Moving bytes")]
    body = _tag(
        "body",
        _tag("h1", title),
        *(_tag("p", line) for line in text.headlines(found)),
        *_table("Each rank's time", shares, ranks),
        *(_delays(found) if found.delays else []),
        *_table("The costliest tensors", ["Calls", "Size", "Moving"], tensors),
    )
    page = ElementTree.tostring(_tag("html", head, body, lang="en"), "unicode", "html")
    return f"<!doctype html>\n{page}\n"


def _tag(kind: str, *contents: Content, **attributes: Any) -> Element:
    """An attribute ``class_`` becomes class, and ``text_anchor`` becomes text-anchor."""
    names = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(kind, names)
    for content in contents:
        if not isinstance(content, str):
            element.append(content)
        elif len(element):
            element[-1].tail = content
        else:
            element.text = content
    return element


def _legend(color: str, label: str) -> Element:
    return _tag("span", _tag("span", "\N{BLACK SQUARE}", style=f"color:{color}"), f" {label} ")


def _table(title: str, header: Sequence[Content], rows: Sequence[Element]) -> List[Element]:
    cells = [_tag("th"), *(_tag("th", each) for each in header), _tag("th")]
    return [_tag("h2", title), _tag("table", _tag("tr", *cells), *rows)]


def _row(name: str, cells: Sequence[str], waiting: float, moving: float) -> Element:
    bars = [
        _tag("span", style=f"width:{share:.2%};background:{color}")
        for share, color in [(waiting, _WAITING), (moving, _MOVING)]
    ]
    return _tag(
        "tr",
        _tag("td", name, class_="name"),
        *(_tag("td", cell) for cell in cells),
        _tag("td", _tag("div", *bars), class_="bar"),
    )


def _delays(found: Findings) -> List[Element]:
    delays = sorted(found.delays, key=lambda delay: -delay.seconds)[:_MOST_DOTS]
    late = found.straggler and found.straggler.rank
    # One long wait must not flatten the rest, so those above the scale sit at its top.
    top = min(delays[0].seconds, 1.5 * delays[len(delays) // 20].seconds) or 1
    first, last = min(delay.at for delay in delays), max(delay.at for delay in delays)
    chart = _tag("svg", viewBox="0 0 840 220", role="img")
    for part in (0, 0.5, 1):
        x, y = 80 + 730 * part, 190 - 180 * part
        is_clipped = part == 1 and delays[0].seconds > top
        label = "\N{GREATER-THAN OR EQUAL TO} " * is_clipped + text.duration(top * part)
        moment = f"{first + (last - first) * part:.2f} s"
        chart.append(_tag("path", d=f"M80 {y}H810", stroke="#dce0e5"))
        chart.append(_tag("text", label, x=72, y=y + 4, text_anchor="end"))
        chart.append(_tag("text", moment, x=x, y=212, text_anchor="middle"))
    for rank, at, seconds, tensor in delays:
        x, y = 80 + 730 * (at - first) / (last - first or 1), 190 - 180 * min(1, seconds / top)
        tip = _tag("title", f"rank {rank}, {text.duration(seconds)}: {tensor}")
        color = _WAITING if rank == late else _OTHER
        chart.append(_tag("circle", tip, cx=f"{x:.1f}", cy=f"{y:.1f}", r=3, fill=color))
    legends = [] if late is None else [_legend(_WAITING, f"Rank {late}"), _legend(_OTHER, "Others")]
    return [_tag("h2", "How late the last rank was"), _tag("p", *legends), chart]
