"""Draws each engine's time, as a multiple of the base engine's."""

import math
from html import escape

from .report import Row

LABEL_WIDTH, PIXELS_PER_DOUBLING, BAR_HEIGHT, GROUP_GAP = 150, 75, 15, 14
COLORS = ["#d9480f", "#3b6fb6", "#8a8f98", "#c9a227", "#2f8f5b", "#7342d1"]


def render_svg(rows: list[Row], base: str) -> str:
    """Lengths are logarithmic, so that a peer at 1.2 and one at 20 can both be read."""
    engines = list(dict.fromkeys(row.engine for row in rows))
    times = {(row.workload, row.engine): row.median()["total_s"] for row in rows if not row.error}
    shapes, y = [], 44
    for workload in dict.fromkeys(row.workload for row in rows if (row.workload, base) in times):
        shapes.append(f'<text x="8" y="{y + 11}" font-weight="600">{escape(workload)}</text>')
        for index, engine in enumerate(engines):
            if seconds := times.get((workload, engine)):
                ratio = seconds / times[workload, base]
                width = max(2, PIXELS_PER_DOUBLING * (1 + math.log2(ratio)))
                color = COLORS[index % len(COLORS)]
                label = f"{escape(engine)} {seconds:.2f} s" + (f" · {ratio:.1f}&#215;" if engine != base else "")
                shapes.append(
                    f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width:.0f}" height="{BAR_HEIGHT - 3}" fill="{color}"/>'
                )
                shapes.append(f'<text x="{LABEL_WIDTH + width + 6:.0f}" y="{y + 10}">{label}</text>')
                y += BAR_HEIGHT
        y += GROUP_GAP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="780" height="{y}" font-family="sans-serif" font-size="12">\n'
        f'<rect width="100%" height="100%" fill="#fff"/>\n'
        f'<text x="8" y="22" font-size="14">Time to the result, against {escape(base)}, on a logarithmic scale</text>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
