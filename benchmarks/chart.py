"""Draw rates as an SVG bar chart."""

from collections.abc import Mapping
from html import escape

WIDTH, LEFT, LONGEST, ROW = 640, 110, 460, 24


def bars(groups: Mapping[str, Mapping[str, float]]) -> str:
    """One group of bars for each workload, each on its own scale. A title names its unit."""
    marks, y = [], 6
    for title, rates in groups.items():
        y, fastest = y + ROW, max(rates.values())
        marks.append(f'<text x="12" y="{y}" font-weight="bold">{escape(title)}</text>')
        for name, rate in rates.items():
            y += ROW
            length = max(1, round(rate / fastest * LONGEST))
            colour = "#2a7f62" if name == "creche" else "#9aa5ad"
            marks += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LEFT}" y="{y - 14}" width="{length}" height="18" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6}" y="{y}">{rate:,.0f}</text>',
            ]
        y += ROW // 2
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 6}"'
            ' font-family="sans-serif" font-size="13" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="white"/>',
            *marks,
            "</svg>\n",
        ]
    )
