"""The terms that may drive a state of a network, their penalties, and the screen that finds the
few among them that are worth a regression."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sdeid.chance import critical_gain
from sdeid.learners.units.regression import whitening
from sdeid.learners.units.steps import Residuals, Steps
from sdeid.models.network import NetworkModel
from sdeid.models.sparse import Sparse, shifted
from sdeid.resources import chunks
from sdeid.sde import formulas
from sdeid.sde.batch import Batch

FALSE_SHARE = 0.005  # the false discovery rate among the terms of each kind
RARER = 0.2  # the prior odds of a kind with one more degree
NOMINATION = critical_gain(0.001)  # the gain in the screen that earns a place in the regression
SAMPLE = 1000  # steps, from which the screen takes a candidate's variance
SCREENED_PRODUCTS = 5e10  # the multiplications allowed for the screen of all pairs of states


class Form(NamedTuple):
    """Of a term in a source a, and perhaps in the driven state b. A and B are their phases, and
    S is the argument of a's sigmoid."""

    text: str
    degree: int  # 4 for a function that is no polynomial
    factors: tuple[tuple[str, str], ...] = ()  # it is the sum of these products, in b and in a


PRODUCT = Form("{a}*{b}", 2, (("{b}", "{a}"),))
POWERS = [Form("{a}" + f"**{k}" * (k > 1), k) for k in range(1, 6)]
WAVES = [Form(text, 4) for text in ("sin({A})", "cos({A})", "tanh({S})")]
OWN = [*POWERS, *WAVES]
COUPLINGS = [
    *(form._replace(factors=(("1", form.text),)) for form in (*POWERS[:3], *WAVES)),
    PRODUCT,
    Form("{a}**2*{b}", 3, (("{b}", "{a}**2"),)),
    Form("{a}*{b}**2", 3, (("{b}**2", "{a}"),)),
    Form("sin({A} - {B})", 4, (("cos({B})", "sin({A})"), ("-sin({B})", "cos({A})"))),
    Form("cos({A} - {B})", 4, (("cos({B})", "cos({A})"), ("sin({B})", "sin({A})"))),
]
ALONE = COUPLINGS[:6]  # functions of the source alone
USUAL = [COUPLINGS[k] for k in (0, 3, 5, 6, 9)]  # a, sin a, tanh a, a b and sin(a − b)
Kinds = Counter[tuple[str, int]]  # how many terms there are, by their form and number of sources


class Term(NamedTuple):
    text: str
    form: Form
    sources: tuple[int, ...] = ()  # the variables in it, other than the driven state

    @property
    def kind(self) -> tuple[str, int]:
        return self.form.text, len(self.sources)


class Library:
    def __init__(self, model: NetworkModel, steps: Steps, family: Sparse) -> None:
        structure, self.steps = model.structure, steps
        self.names, plain = structure.variables, shifted(structure, model.box)
        self._plain = {
            j: formulas.text(x) if x.is_Symbol else f"({formulas.text(x)})"
            for j, name in enumerate(self.names)
            if (x := plain.get(name)) is not None
        }
        # A wave of a plain variable differs from its powers only if that spans about a radian.
        strides, widths = steps.points.diff().abs().median(1).values, model.box.diff(dim=0)[0]
        self._phases = {
            j: f"2*pi*{name}/{structure.periods[name]!r}" if name in structure.periods else name
            for j, name in enumerate(self.names)
            if name in structure.angles or (family.degree is None and strides[j] < 1 < widths[j])
        }
        self.sigmoids = dict(self._phases)  # until the edges show a better centre and width
        self._degree = 5 if family.degree is None else family.degree
        names = formulas.names(structure)
        texts = [formulas.text(formulas.parse(term, names, "model.terms")) for term in family.terms]
        self._added = list(zip(texts, Batch.of(texts, self.names).uses, strict=True))

    def term(self, form: Form, state: int, a: int, b: int | None = None) -> Term | None:
        """None if those variables do not take that form."""
        b = state if b is None else b
        if form == PRODUCT and self.names[a] > self.names[b]:
            a, b = b, a
        if not (text := self._written(form.text, a, b)) or (
            "{a}" in form.text and form.degree > self._degree
        ):
            return None
        text = text.strip("()") if form.text == "{a}" else text
        return Term(text, form, tuple(sorted({a, b} - {state})))

    def rewritten(self, term: Term, state: int) -> Term:
        """With the sigmoid's present centre and width."""
        if "{S}" not in term.form.text:
            return term
        return self.term(term.form, state, (*term.sources, state)[0]) or term

    def own(self, state: int) -> list[Term]:
        """The constant, the functions of the state alone, and the user's own terms."""
        terms = [Term("1", Form("1", 1)), *filter(None, (self.term(f, state, state) for f in OWN))]
        added = (Term(t, Form("", 1), tuple(sorted({*used} - {state}))) for t, used in self._added)
        return [*terms, *added]

    def penalty(self, term: Term, found: Kinds) -> float:
        """Benjamini and Hochberg's adaptive threshold among the terms of a kind, given how many of
        them the other states have. Units tend to be alike, so the usual form wins a near tie."""
        candidates = len(self.steps.measured) * math.comb(len(self.names) - 1, len(term.sources))
        is_angle = any(j not in self._plain for j in term.sources)
        expected = found[term.kind] + RARER ** (0 if is_angle else term.form.degree - 1)
        return critical_gain(
            min(FALSE_SHARE * expected / max(1, candidates - found[term.kind]), 0.1)
        )

    def nominees(
        self, residuals: Residuals, held: dict[int, list[Term]], thorough: bool
    ) -> dict[int, dict[Term, float]]:
        """For some states, the best term of each source, with its score test's gain beside the
        terms that the state holds. Each form costs one matrix product of the residuals with the
        variables. A product of two other states is tried where one of them already drives this
        one, and if `thorough`, on a share of the steps, for every pair."""
        points, states = self.steps.points[:, :-1], list(held)
        roots = self.steps.lengths * (residuals.precisions / residuals.dispersions[:, None]).sqrt()
        some = slice(None, None, max(1, points.shape[1] // SAMPLE))
        pulls = residuals.whitened / residuals.dispersions[:, None].sqrt()
        bases = points.new_zeros(len(pulls), max(map(len, held.values())), len(roots[0, some]))
        for i, terms in held.items():
            own = Batch.of([term.text for term in terms], self.names)(points) * roots[i]
            white = whitening(own @ own.T)
            pulls[i] -= white.T @ (white @ (own @ pulls[i])) @ own
            bases[i, : len(own)] = whitening(own[:, some] @ own[:, some].T) @ own[:, some]
        pulls *= roots
        found: dict[int, dict[Term, float]] = {i: {} for i in states}

        def nominate(form: Form, probes: Sequence[tuple[int, int]], gains: Tensor) -> None:
            gains = gains.nan_to_num(0, 0).cpu()
            places = (gains > NOMINATION).nonzero().tolist()
            for (row, a), gain in zip(places, gains[gains > NOMINATION].tolist(), strict=True):
                i, b = probes[row]
                if a not in (i, b) and (term := self.term(form, i, a, b)):
                    found[i][term] = gain

        for form in COUPLINGS:
            probes = [(i, i) for i in states]
            if form == PRODUCT:
                probes += sorted({(i, j) for i in states for t in held[i] for j in t.sources})
            driven, partners = map(list, zip(*probes, strict=True))
            lefts = self._batch([left for left, _ in form.factors], partners)
            rights = self._batch([right for _, right in form.factors], range(len(points)))
            count, scores = len(form.factors), points.new_zeros(len(probes), len(points))
            for part in chunks(points.shape[1], 1024, points.device):
                left = lefts(points[:, part]).unflatten(0, (count, -1)).mul_(pulls[driven, part])
                right = rights(points[:, part]).unflatten(0, (count, -1))
                scores += (left.float() @ right.float().mT).sum(0)
            left = lefts(points[:, some]).unflatten(0, (count, -1)) * roots[driven, some]
            right = rights(points[:, some]).unflatten(0, (count, -1))
            whole = ((left[:, None] * left) @ (right[:, None] * right).mT).sum((0, 1))
            shared = sum(((left * q[driven]) @ right.mT).sum(0) ** 2 for q in bases.unbind(1))
            variances = (whole - shared).maximum(1e-9 * whole) * points.shape[1] / left.shape[2]
            nominate(form, probes, scores.square() / (2 * variances))
        if thorough:
            stride = math.ceil(points.numel() * len(points) * len(states) / SCREENED_PRODUCTS)
            centred = points[:, ::stride] - points.mean(1, keepdim=True)
            centred = (centred / centred.std(1, keepdim=True)).float()
            variances = centred.square() @ centred.square().T / centred.shape[1]
            for i in states:
                pull = (pulls[i, ::stride] / pulls[i, ::stride].norm()).float()
                gains = ((centred * pull) @ centred.T).square().div_(2 * variances).tril_(-1)
                b = int(gains.nan_to_num_(0).amax(1).argmax())
                nominate(PRODUCT, [(i, b)], gains[None, b])
        return found

    def _batch(self, texts: Sequence[str], variables: Sequence[int]) -> Batch:
        return Batch.of(
            [self._written(t, j, j) or "0" for t in texts for j in variables], self.names
        )

    def _written(self, text: str, a: int, b: int) -> str | None:
        words = {"a": self._plain.get(a), "b": self._plain.get(b)}
        words |= {"A": self._phases.get(a), "B": self._phases.get(b), "S": self.sigmoids.get(a)}
        is_barred = "tanh" in text and a not in self._plain
        if is_barred or any(f"{{{key}}}" in text for key, word in words.items() if not word):
            return None
        return text.format(**words)
