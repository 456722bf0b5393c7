"""A bar for each row that has a target, as SVG."""

from html import escape

from report import number
from results import Figure, Result

WIDTH, LEFT, TOP, PITCH = 860, 290, 78, 22
# The length of a bar that just meets its target, and how many of those fit.
UNIT, MOST = 180, 2
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 15px; font-weight: 600 } .quiet { fill: #59636e }
.met { fill: #2a7ab0 } .missed { fill: #d9822b }
.grid { stroke: #e4e7eb } .target { stroke: #1f2328; stroke-dasharray: 4 3 }
"""


def headline(result: Result) -> Figure | None:
    """The row's first figure with a target, or the worst of several contestants'.

    Memory is most rows' second target, and counts only where it is the first figure of all.
    """
    first, rest = result.figures[:1], result.figures[1:]
    rest = [each for each in rest if not each.name.startswith("peak memory")]
    alike = [each for each in first + rest if each.target]
    alike = [each for each in alike if each.name == alike[0].name]
    return min(alike, key=lambda each: each.margin or 0, default=None)


def text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} class="{style}">{escape(words)}</text>'


def rule(times: float, bottom: int, style: str) -> str:
    x = LEFT + times * UNIT
    return f'<line x1="{x:.0f}" x2="{x:.0f}" y1="{TOP - 4}" y2="{bottom}" class="{style}"/>'


def svg(results: list[Result]) -> str:
    bars = [(result.name, figure) for result in results if (figure := headline(result))]
    bottom = TOP + PITCH * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 16}" role="img">',
        f"<title>Each result against its target</title><style>{STYLE}</style>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(16, 26, "Each result against its target", "title"),
        text(
            16,
            44,
            "Longer is better: a rate over its target, or a limit over the cost. Orange is a miss.",
            "quiet",
        ),
    ]
    for times, label in (
        (0, "0"),
        (0.5, "0.5"),
        (1, "target"),
        (1.5, "1.5"),
        (MOST, f"{MOST} or more"),
    ):
        parts += [
            rule(times, bottom, "grid"),
            text(LEFT + times * UNIT, TOP - 10, label, "quiet", "middle"),
        ]
    for place, (name, figure) in enumerate(bars):
        y = TOP + PITCH * place
        length = min(figure.margin or 0, MOST) * UNIT
        style = "met" if figure.met else "missed"
        parts += [
            text(16, y + 14, name),
            text(LEFT - 8, y + 14, figure.name.split(", time ")[-1], "quiet", "end"),
            f'<rect x="{LEFT}" y="{y + 3}" width="{length:.1f}" height="14" class="{style}"/>',
            text(LEFT + MOST * UNIT + 72, y + 14, number(figure.value), "", "end"),
            text(LEFT + MOST * UNIT + 84, y + 14, figure.target or "", "quiet"),
        ]
    return "\n".join([*parts, rule(1, bottom, "target"), "</svg>", ""])
