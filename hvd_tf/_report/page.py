"""The findings as one page, which loads nothing and runs no script."""

from html import escape
from typing import Sequence

from hvd_tf._report import text
from hvd_tf._report.analysis import Findings

_WAITING, _MOVING, _OTHER = "#d9822b", "#1f5fa8", "#8a94a0"
_MOST_DOTS = 3000
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>hvd_tf report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2127; max-width: 56em; margin: 2em auto;
  padding: 0 1em }
p, h1, .name { overflow-wrap: anywhere } p { margin: .3em 0 } h2 { margin: 1.5em 0 .3em }
table { width: 100%; border-collapse: collapse }
td, th { padding: .15em .6em .15em 0; text-align: right; white-space: nowrap }
.name { text-align: left; white-space: normal }
.bar { width: 45% } .bar div { display: flex; height: 1em; background: #edf0f3 }
svg { width: 100% } svg text { font-size: 12px; fill: #5f6b7c }
</style>
"""


def render(found: Findings, title: str) -> str:
    ranks = [
        _row(f"Rank {rank}", [f"{wait:.0%}", f"{move:.0%}"], wait, move)
        for rank, (wait, move) in text.shown_ranks(found)
    ]
    most = found.tensors[0].moving or 1
    tensors = [
        _row(name, [f"{calls:,}", text.size(size), text.duration(moving)], 0, moving / most)
        for moving, name, calls, size in found.tensors[: 2 * text.SHOWN]
    ]
    shares = [_key(_WAITING, "Waiting for peers"), _key(_MOVING, "Moving bytes")]
    parts = [
        f"{_HEAD}<h1>{escape(title)}</h1>",
        *(f"<p>{escape(line)}</p>" for line in text.headlines(found)),
        _table("Each rank's time", shares, ranks),
        _delays(found) if found.delays else "",
        _table("The costliest tensors", ["Calls", "Size", "Moving"], tensors),
    ]
    return "\n".join(parts) + "\n</html>\n"


def _key(color: str, label: str) -> str:
    return f'<span style="color:{color}">&#9632;</span> {label}'


def _table(title: str, header: Sequence[str], rows: Sequence[str]) -> str:
    cells = "".join(f"<th>{each}" for each in ["", *header, ""])
    return "\n".join([f"<h2>{title}</h2><table><tr>{cells}", *rows, "</table>"])


def _row(name: str, cells: Sequence[str], waiting: float, moving: float) -> str:
    bars = "".join(
        f'<span style="width:{share:.2%};background:{color}"></span>'
        for share, color in [(waiting, _WAITING), (moving, _MOVING)]
    )
    numbers = "".join(f"<td>{cell}" for cell in cells)
    return f'<tr><td class="name">{escape(name)}{numbers}<td class="bar"><div>{bars}</div>'


def _delays(found: Findings) -> str:
    delays = sorted(found.delays, key=lambda delay: -delay.seconds)[:_MOST_DOTS]
    late = found.straggler and found.straggler.rank
    # One long wait must not flatten the rest, so those above the scale sit at its top.
    top = min(delays[0].seconds, 1.5 * delays[len(delays) // 20].seconds) or 1
    first, last = min(delay.at for delay in delays), max(delay.at for delay in delays)
    marks = []
    for part in (0, 0.5, 1):
        x, y = 80 + 730 * part, 190 - 180 * part
        label = "&#8805; " * (part == 1 and delays[0].seconds > top) + text.duration(top * part)
        marks.append(
            f'<path d="M80 {y}H810" stroke="#dce0e5"/><text x="72" y="{y + 4}" text-anchor="end">'
            f'{label}</text><text x="{x}" y="212" text-anchor="middle">'
            f"{first + (last - first) * part:.2f} s</text>"
        )
    for rank, at, seconds, tensor in delays:
        x, y = 80 + 730 * (at - first) / (last - first or 1), 190 - 180 * min(1, seconds / top)
        color = _WAITING if rank == late else _OTHER
        marks.append(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{color}">'
            f"<title>rank {rank}, {text.duration(seconds)}: {escape(tensor)}</title></circle>"
        )
    keys = "" if late is None else f"{_key(_WAITING, f'Rank {late}')} {_key(_OTHER, 'Others')}"
    return (
        f"<h2>How late the last rank was</h2><p>{keys}</p>"
        f'<svg viewBox="0 0 840 220" role="img">{"".join(marks)}</svg>'
    )
