"""How a model shows itself in Python: as text, in a notebook, as LaTeX and as figures."""

from __future__ import annotations

import html
from abc import abstractmethod
from typing import TYPE_CHECKING

from sdeid.analysis.quantities import Analysable
from sdeid.errors import SdeidError, require_count
from sdeid.models import printing
from sdeid.result import boundaries
from sdeid.result.written import Written, latex
from sdeid.sde.chains import Populations
from sdeid.sde.expressions import Expressions
from sdeid.sde.latent_keys import written as latent_keys
from sdeid.sde.system import System
from sdeid.statespace.observation import ObservationModel

if TYPE_CHECKING:
    from sdeid.analysis.verdict import Verdict
    from sdeid.figures.overview import Figures

COLOURS = {True: "#D55E00", False: "#0072B2"}  # of a verdict that has problems, and of one without


class Shown(Analysable):
    @property
    @abstractmethod
    def written(self) -> list[Written]:
        """The equations of each regime."""

    @property
    @abstractmethod
    def parts(self) -> list[str]:
        """What the model has beside its equations, in sentences."""

    @property
    def verdict(self) -> Verdict | None:
        return None

    @property
    def description(self) -> list[str]:
        """The equations, their constants' intervals and the remarks, line by line."""
        lines = (line for block in self.written for line in block.text)
        return [printing.convention(self.structure), *lines]

    def latex(self, digits: int = 4) -> str:
        """The equations as an `aligned` environment of amsmath, with g, G and D."""
        require_count("digits", digits, most=17)
        return latex(self.written, bool(self.jumps), bool(self.volatility), digits)

    def regime_title(self, k: int) -> str:
        kind = "Population" if isinstance(self.latent.chain, Populations) else "Regime"
        return f"{kind} {k}" if self.latent.regimes > 1 else ""

    def _require_one_regime(self) -> None:
        if self.latent.regimes > 1:
            raise SdeidError("Each regime has its own formulas. Ask one, as in sde.regimes[0].")

    def __str__(self) -> str:
        verdict = [self.verdict.text] if self.verdict else []
        return "\n".join([*self.description, *self.parts, *verdict])

    def __repr__(self) -> str:
        return str(self)

    def _repr_latex_(self) -> str:
        return f"$${self.latex()}$$"

    def _repr_html_(self) -> str:
        def tag(name: str, text: str, look: str = "") -> str:
            return f'<{name} style="margin: .3em 0; {look}">{html.escape(text)}</{name}>'

        pieces = [tag("p", printing.convention(self.structure), "opacity: .75")]
        for block in self.written:
            pieces += [tag("p", block.title, "font-weight: bold")] if block.title else []
            pieces.append(
                tag("pre", "\n".join(block.lines), "white-space: pre-wrap; font-size: 1.1em")
            )
            pieces += [tag("p", line, "opacity: .75") for line in block.noise_lines + block.remarks]
            if block.constants:
                rows = "".join(
                    f"<tr>{tag('td', c.equation)}{tag('td', c.term)}{tag('td', str(c))}</tr>"
                    for c in block.constants
                )
                summary = "<summary>95% intervals</summary>"
                pieces.append(f"<details>{summary}<table>{rows}</table></details>")
        pieces += [tag("p", line) for line in self.parts]
        if verdict := self.verdict:
            edge = f"border-left: 4px solid {COLOURS[bool(verdict.problems)]}; padding-left: .6em"
            pieces.append(tag("p", verdict.text, edge))
        # These classes keep MathJax from reading a $ in a user's name.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(pieces)}</div>'


class TrueSystem(System, Shown):
    """A system given by formulas, as `sdeid.system` returns it."""

    @property
    def written(self) -> list[Written]:
        own = enumerate(self._regimes)
        return [Written.of_system(regime, self.regime_title(k)) for k, regime in own]

    @property
    def parts(self) -> list[str]:
        structure = self.structure
        lines = boundaries.sentences(structure, ObservationModel())
        lines += [
            f"The input {name} is {x:.6g} by default." for name, x in structure.inputs.items()
        ]
        return lines + [f"{k}: {v}" for k, v in latent_keys(self.latent, structure.states).items()]

    def expressions(self) -> Expressions:
        """f, g, G and D as SymPy matrices."""
        self._require_one_regime()
        return super().expressions().with_plain_symbols()

    def plot(self) -> Figures:
        """The landscape, the drift and the noise over the domain, as Matplotlib figures by name."""
        from sdeid.figures.overview import Figures  # late: Matplotlib is slow to import
        from sdeid.figures.scene import Scene

        return Figures.of(Scene(self))
