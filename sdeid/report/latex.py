"""A table as LaTeX, in which users' text stays text."""

import re

SYMBOLS = {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
SYMBOLS |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
# After \\ or a rule, a bare [ or * would be read as that command's option.
SYMBOLS |= {sign: "{" + sign + "}" for sign in "[]*"} | {sign: "\\" + sign for sign in "&%$#_{}"}


def tabular(table: list[list[str]], numeric: range) -> str:
    """`table` begins with its header. The `numeric` columns hold numbers, as in 1.2e-05 ± 3e-06."""
    header, *rows = table
    cells = [[_number(c) if k in numeric else _text(c) for k, c in enumerate(row)] for row in rows]
    first, *lines = (" & ".join(row) + r" \\" for row in (map(_text, header), *cells))
    columns = "".join("r" if k in numeric else "l" for k in range(len(header)))
    opening = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    return "\n".join([*opening, first, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}", ""])


def _text(text: str) -> str:
    return text.translate(str.maketrans(SYMBOLS))


def _number(text: str) -> str:
    powers = re.sub(r"e([-+]\d+)", lambda match: rf" \times 10^{{{int(match[1])}}}", text)
    return "$" + powers.replace("±", r"\pm").replace(",", "{,}") + "$" if text else ""
