"""A fitted model or a true system in writing: as text, as LaTeX and as SymPy expressions."""

import math
import re
import unicodedata
from dataclasses import dataclass, field

import sympy
from sympy.printing.latex import greek_letters_set

from sdeid.errors import SdeidError
from sdeid.models import printing
from sdeid.models.fitted import FittedSDE
from sdeid.sde import formulas
from sdeid.sde.definition import Definition
from sdeid.sde.expressions import Expressions
from sdeid.sde.structure import Structure
from sdeid.sde.system import System

MOST_FACTORED = 4
Formulas = dict[str, sympy.Expr | None]  # by their left-hand sides; None for a flexible function


@dataclass(frozen=True)
class Written:
    """The equations of one regime."""

    structure: Structure
    title: str  # empty if it is the only one
    lines: list[str]
    constants: list[printing.Constant] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    digits: int = printing.SHOWN_DIGITS

    @classmethod
    def of_model(cls, model: FittedSDE, title: str, remarks: list[str]) -> "Written":
        lines, constants = printing.formula_lines(model), printing.constants(model)
        return cls(model.structure, title, lines, constants, remarks, _digits(model))

    @classmethod
    def of_system(cls, system: System, title: str) -> "Written":
        own, states = System.expressions(system), system.structure.states
        named = dict(own.sources) or {f"f[{x}]": f for x, f in zip(states, own.f, strict=True)}
        if not system.structure.hamiltonian:
            kind, matrix = ("G" if own.by_covariance else "g"), own.noise
            named |= _entries(kind, matrix, states)
        lines = [_line(label, value, printing.SHOWN_DIGITS) for label, value in named.items()]
        return cls(system.structure, title, lines)

    def formulas(self, beginning: str | tuple[str, ...] = "") -> Formulas:
        pairs = (line.split(" = ", 1) for line in self.lines if line.startswith(beginning))
        names = self.structure.variables
        return {
            label: None if text == printing.FLEXIBLE else formulas.read(text, names)
            for label, text in pairs
        }

    @property
    def other_noise(self) -> dict[str, Formulas]:
        """The noise in those of the forms g, G and D that the equations do not have."""
        states, entries = self.structure.states, self.formulas(("g[", "G["))
        if not entries or None in entries.values():
            return {}
        by_covariance = next(iter(entries))[0] == "G"
        noise = sympy.zeros(len(states), len(states) if by_covariance else self.structure.noises)
        for label, value in entries.items():
            row, _, column = label[2:-1].partition(",")
            if by_covariance:
                j, k = states.index(row), states.index(column)
                noise[j, k] = noise[k, j] = value
            else:
                noise[states.index(row), int(column or 1) - 1] = value
        own = Expressions((), sympy.zeros(len(states), 1), noise, by_covariance)
        forms = {} if by_covariance else {"G": own.G}
        # The Cholesky factor of a full G would run to pages, unless it is small and constant.
        is_short = len(states) <= MOST_FACTORED and not noise.free_symbols
        if by_covariance and (noise.is_diagonal() or is_short):
            forms["g"] = own.g
        found = {kind: _entries(kind, matrix, states) for kind, matrix in forms.items()}
        return {
            k: some for k, some in (found | {"D": _entries("D", own.D, states)}).items() if some
        }

    @property
    def noise_lines(self) -> list[str]:
        words = {"g": "As an amplitude", "G": "As a covariance", "D": "As a diffusion coefficient"}
        return [
            f"{words[kind]}: "
            + ", ".join(_line(label, value, self.digits) for label, value in entries.items())
            for kind, entries in self.other_noise.items()
        ]

    @property
    def text(self) -> list[str]:
        lines = [*self.lines, *self.noise_lines]
        if self.constants:
            lines += [
                "95% intervals:",
                *(f"  {c.equation}  {c.term}:  {c}" for c in self.constants),
            ]
        lines += self.remarks
        return [f"{self.title}:", *(f"  {line}" for line in lines)] if self.title else lines

    def latex_rows(self, digits: int) -> list[str]:
        digits += self.digits - printing.SHOWN_DIGITS  # those that a far origin needs
        names = {formulas.symbol(name): _latex_name(name) for name in self.structure.variables}
        rows = [rf"&\text{{{self.title}:}}"] if self.title else []
        others = {k: v for entries in self.other_noise.values() for k, v in entries.items()}
        for label, value in (self.formulas() | others).items():
            letter, *indices = re.split(r"[\[,]", label.rstrip("]"))
            below = ",".join([*filter(None, [letter[1:]]), *map(_latex_name, indices)])
            right = r"\text{a smooth function}"
            if value is not None:
                shown = value.xreplace(
                    {n: sympy.Float(n, digits) for n in value.atoms(sympy.Float)}
                )
                right = sympy.latex(shown, symbol_names=names, order="grlex", ln_notation=True)
            rows.append(rf"{letter[0]}_{{{below}}} &= {right}" if below else f"{letter} &= {right}")
        return rows


def _digits(model: FittedSDE) -> int:
    """SymPy multiplies out c (x − x₀), and the terms then cancel if x₀ is far from zero."""
    low, high = model.box
    scales = (high - low).tolist()
    scales[-1] = min([scales[-1], *model.structure.forcing])
    pairs = zip(low.abs().maximum(high.abs()).tolist(), scales, strict=True)
    extra = max((math.log10(far / scale) for far, scale in pairs if far > scale > 0), default=0)
    return min(printing.EXACT_DIGITS, printing.SHOWN_DIGITS + round(extra))


def latex(blocks: list[Written], jumps: bool, volatile: bool, digits: int) -> str:
    """An `aligned` environment, for use inside any display."""
    structure, d = blocks[0].structure, r"\mathrm{d}"
    leaps = rf" + {d}J" if jumps else ""
    if structure.hamiltonian:
        force = "F - " if structure.forces else "-"
        noise = rf"\textstyle\sum_{{k \ge 1}} \partial_%s H_k \circ {d}W_k"
        rows = [
            rf"{d}p &= ({force}\partial_q H_0)\,{d}t - {noise % 'q'}{leaps}",
            rf"{d}q &= \partial_p H_0\,{d}t + {noise % 'p'}",
        ]
    else:
        state = _latex_name(structure.states[0]) if structure.dimension == 1 else r"\mathbf{x}"
        drift, scale = r"-\nabla U" if structure.gradient else "f", "e^{h}" if volatile else ""
        change = rf"{d}{state} &= {drift}\,{d}t + g{scale}\,{d}W{leaps}"
        rows = [change + r", \quad G = g g^\top, \quad D = G/2"]
    rows += [row for block in blocks for row in block.latex_rows(digits)]
    return "\\begin{aligned}\n" + " \\\\\n".join(rows) + "\n\\end{aligned}"


def expressions_of(model: FittedSDE) -> Expressions:
    if not (keys := printing.definition(model)):
        raise SdeidError(
            "This model has a smooth function or a network, which has no formula. Use sde.drift "
            "and sde.covariance, or fit with model=sparse."
        )
    return System(Definition(**keys)).expressions()


def _entries(kind: str, matrix: sympy.Matrix, states: tuple[str, ...]) -> Formulas:
    """Those that are not zero. G and D are symmetric, and g has a column for each noise."""
    if kind != "g":
        pairs = ((j, k) for j in range(len(states)) for k in range(j + 1))
        return {f"{kind}[{states[j]},{states[k]}]": matrix[j, k] for j, k in pairs if matrix[j, k]}
    return {
        printing.amplitude_label(states[j], k + 1, matrix.cols): matrix[j, k]
        for j in range(matrix.rows)
        for k in range(matrix.cols)
        if matrix[j, k]
    }


def _line(label: str, value: sympy.Expr, digits: int) -> str:
    return f"{label} = {printing.rounded_text(value, digits)}"


def _latex_name(name: str) -> str:
    """A letter is a symbol, and anything longer is text. Names hold only letters, digits and _."""
    if match := re.fullmatch(r"([^\W\d_])_?(\d+|(?<=_)[^\W\d_])", name):
        return f"{{{_latex_name(match[1])}_{{{_latex_name(match[2])}}}}}"
    *kind, letter = unicodedata.name(name, "?").split() if len(name) == 1 else [name]
    letter = letter.lower().replace("lamda", "lambda") if kind[:1] == ["GREEK"] else name
    if letter in greek_letters_set:
        return f"{{{sympy.latex(sympy.Symbol(letter.title() if 'CAPITAL' in kind else letter))}}}"
    if name.isascii() and (len(name) == 1 or name.isdigit()) and name != "_":
        return name
    return r"\mathrm{" + name.replace("_", r"\_") + "}"
