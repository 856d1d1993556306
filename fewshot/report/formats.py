"""Tables as Markdown, LaTeX and CSV. In each, users' text stays text."""

import csv
import io
import math
import re
from collections.abc import Sequence
from itertools import groupby

from dape_d2.utils.errors import DapeError
from dape_d2.utils.markdown import escape_markdown, markdown_table
from dape_d2.utils.text import csv_text

from .layouts import Line, Score, Table

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*-`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": "--"}
)
LATEX_NEEDS = r"% Needs \usepackage{booktabs,graphicx}; for text in other scripts, LuaLaTeX too."
# More score columns than VOC's grid has are shared among several LaTeX tables.
MAX_LATEX_COLUMNS = 15
# The first fields of a `Score`.
CSV_PARTS = ("mean", "ci95", "n", "failed")


def to_markdown(tables: Sequence[Table]) -> str:
    parts = []
    for table in tables:
        header = [*table.labels, *map(_heading, table.columns)]
        cells = [
            [*line.labels, *("".join(_words(s, line, table)) for s in line.scores)]
            for line in table.lines
        ]
        parts += [markdown_table(header, cells), *(f"{escape_markdown(n)}\n" for n in table.notes)]
    return "\n".join(parts)


def to_latex(tables: Sequence[Table], caption: str = "", label: str = "") -> str:
    """The `caption` is text, and leads each float's own. Later floats' labels end in -2, -3..."""
    if not re.fullmatch(r"[\w:.\-/]*", label):
        raise DapeError(f"The label {label!r} may hold only letters, digits and _ : . - /")
    floats: list[str] = []
    for table in tables:
        count = max(1, len(table.columns))
        width = math.ceil(count / math.ceil(count / MAX_LATEX_COLUMNS))
        for start in range(0, count, width):
            own = f"{label}-{len(floats) + 1}" if label and floats else label
            floats.append(_latex_float(table, slice(start, start + width), caption, own))
    return "\n".join([LATEX_NEEDS, *floats])


def to_csv(tables: Sequence[Table]) -> str:
    """One header for all tables. Each score is four columns, so that they stay numbers."""
    lines = []
    for table in tables:
        for line in table.lines:
            fields: dict[str, object] = dict(zip(table.labels, map(csv_text, line.labels)))
            if any(other.signed for other in tables):
                fields["scores"] = "difference" if table.signed else "absolute"
            for column, score in zip(table.columns, line.scores):
                name, values = csv_text(_heading(column)), score or [None] * len(CSV_PARTS)
                fields |= {f"{name} {part}": value for part, value in zip(CSV_PARTS, values)}
            lines.append(fields | {"notes": csv_text(" ".join(table.notes))})
    out, header = io.StringIO(), dict.fromkeys(name for line in lines for name in line)
    writer = csv.DictWriter(out, header, lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return out.getvalue()


FORMATS = {"md": to_markdown, "latex": to_latex, "csv": to_csv}


def _heading(column: tuple[str, str]) -> str:
    return " ".join(column).strip()


def _words(score: Score | None, line: Line, table: Table) -> tuple[str, str]:
    """The mean, and what qualifies it: the interval, and n where the line has several."""
    if score is None or score.mean is None:
        return ("failed" if score and score.failed and not score.runs else "–"), ""
    more = f" ± {score.ci95:.1f}" if score.ci95 is not None and score.runs != 1 else ""
    if len({(other.runs, other.failed) for other in line.scores if other}) > 1:
        more += f" (n={score.runs}{f', {score.failed} failed' if score.failed else ''})"
    return format(score.mean, "+z.1f" if table.signed else ".1f"), more


def _latex_text(text: str) -> str:
    return " ".join(text.split()).translate(LATEX_ESCAPES)


def _latex_score(score: Score | None, line: Line, table: Table) -> str:
    mean, more = _words(score, line, table)
    mean = mean.replace("-", "$-$").replace("–", "--")
    mean = rf"\textbf{{{mean}}}" if score and score.best else mean
    return mean + (r"{\scriptsize" + more.replace(" ± ", r"\,$\pm$") + "}" if more else "")


def _latex_float(table: Table, part: slice, caption: str, label: str) -> str:
    columns = table.columns[part]
    # A label that all lines share goes in the caption, which leaves the width to the scores.
    values = list(zip(*(line.labels for line in table.lines)))
    kept = [
        i
        for i, name in enumerate(table.labels)
        if name in ("method", "runs") or len({*values[i]}) > 1
    ]
    shared = [f"{n} {values[i][0]}" for i, n in enumerate(table.labels) if i not in kept]
    caption = " ".join([caption, f"For {', '.join(shared)}." if shared else "", *table.notes])
    reference = rf"\label{{{label}}}" if label else ""

    def row(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    body = [r"\toprule"]
    if any(group for group, _ in columns):
        spans = [(name, len(list(run))) for name, run in groupby(group for group, _ in columns)]
        heads = [rf"\multicolumn{{{n}}}{{c}}{{{_latex_text(name)}}}" for name, n in spans]
        body.append(row([""] * len(kept) + heads))
        first = len(kept) + 1
        for _, count in spans:
            body.append(rf"\cmidrule(lr){{{first}-{first + count - 1}}}")
            first += count
    headings = [*(table.labels[i] for i in kept), *(name for _, name in columns)]
    body.append(row([_latex_text(heading) for heading in headings]))
    for _, block in groupby(table.lines, key=lambda line: line.published):
        body.append(r"\midrule")
        for line in block:
            labels = [_latex_text(line.labels[i]) for i in kept]
            body.append(row(labels + [_latex_score(s, line, table) for s in line.scores[part]]))
    return "\n".join(
        [
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{_latex_text(caption)}}}{reference}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(kept)}{'c' * len(columns)}}}",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            "\\end{table*}\n",
        ]
    )
