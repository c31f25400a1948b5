"""The warm start: a model of any family near an earlier fit, by regression on local estimates."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.learners.noise_search import search_noise
from sdeid.learners.penalised import solve
from sdeid.learners.regression import Regression
from sdeid.learners.transition.constants import with_constants
from sdeid.learners.transition.energies import projected, with_energies
from sdeid.learners.transition.gauge import matched
from sdeid.models.build import assemble, basis_box, bounding_box, build_model
from sdeid.models.fields import FieldModel
from sdeid.models.fitted import FittedSDE, Part
from sdeid.models.formula import Formulas
from sdeid.models.function import Family
from sdeid.models.positive import PositiveModel
from sdeid.models.smooth import Smooth
from sdeid.models.sparse import Sparse
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt
from sdeid.sde.matrices import diagonal, identity, lower_triangle, symmetric
from sdeid.sde.structure import Structure
from sdeid.statespace.cells import Cells

NOISE_ATTEMPTS = 4
# Of smooth terms, over all the functions. A pass costs as their square.
BUDGETS: dict[Part, int] = {"drift": 600, "noise": 300}
OPTIMIZER = LevenbergMarquardt()


@dataclass(frozen=True)
class WarmStart:
    """The targets are the source's f and G at the cells' centres, as the cells correct them."""

    source: FittedSDE
    cells: Cells
    structure: Structure
    domain: Tensor | None  # where later data may lie
    generator: torch.Generator

    def by(self, family: Family | Sparse | Formulas, part: Part, logarithmic: bool) -> FittedSDE:
        """The part that is not named stays the source's own."""
        if isinstance(family, Sparse | Formulas):
            return self._symbolic(family)
        model = self._unfitted(family)
        if part == "drift":
            model = self.source.with_functions(list(model.drift_functions), "drift")
            model = replace(model, periodic=self._periodic)  # type: ignore[call-arg]
        elif part == "noise":
            model = model.with_functions(list(self.source.drift_functions), "drift")
        if part != "drift" and model.noise_functions:
            model = self._logarithmic(model) if logarithmic else self._with_noise(model)
        if part == "noise":
            return model
        return solve(self._regression.only("drift"), model, OPTIMIZER).model

    def _symbolic(self, family: Sparse | Formulas) -> FittedSDE:
        """What is not the user's own formula is the source's; or, for Hamiltonians, terms."""
        structure, base = self.structure, self.source
        if structure.hidden and isinstance(family, Formulas):
            return matched(base, family, self.cells.centres, self.generator)
        if structure != structure.plain:
            sparse = family if isinstance(family, Sparse) else Sparse()
            parts = sparse.drift(structure, self._box), sparse.noise(structure, self._box)
            if structure.gradient:  # G starts constant
                entries = lower_triangle(self._sizes[1].square().diag())
                for function, entry in zip(parts[1], entries, strict=False):
                    function.theta[0] = entry
            base = with_energies(assemble(structure, self._box, *parts), self._regression)
        if isinstance(family, Sparse):
            return base
        drift, noise = family.functions(structure, self._box)
        if noise:
            base = assemble(structure, self._box, base.drift_functions, noise, self._periodic)
        base = base.with_functions(list(drift), "drift") if drift else base
        return with_constants(base, self._regression, self.source.structure.forcing, self.generator)

    def _unfitted(self, family: Family) -> FittedSDE:
        room = basis_box(bounding_box(self.cells.bulk.T), 0.02)
        room = basis_box(self._box, 0.02) if self.structure.hamiltonian else room
        if self.domain is not None and self.domain.shape == room.shape:
            room = basis_box(bounding_box(torch.cat([self._box, self.domain.to(room)]).T), 0.1)
        model = build_model(family, self.structure, room, *self._sizes, self.generator, True)
        for part, budget in BUDGETS.items() if isinstance(family, Smooth) else ():
            functions = model.functions(part)
            most = min(family.max_terms, max(8, budget // max(1, len(functions))))  # type: ignore[attr-defined]
            model = model.with_functions([replace(f, max_terms=most) for f in functions], part)  # type: ignore[call-arg]
        return replace(model, box=self.source.box)

    def _with_noise(self, model: FittedSDE) -> FittedSDE:
        noise, found = self._regression.only("noise"), []
        if model.linear_noise:
            return solve(noise, model, OPTIMIZER).model
        for attempt in range(NOISE_ATTEMPTS):
            if not attempt and model.structure.hamiltonian and model.noise_functions[0].linear:
                pairs = zip(
                    model.noise_functions, self._symbolic(Sparse()).noise_functions, strict=True
                )
                start = [projected(*pair, self.cells.centres) for pair in pairs]
                trial = solve(noise, model.with_functions(start, "noise"), OPTIMIZER).model
            else:
                trial = search_noise(noise, model, OPTIMIZER, self.generator, attempt).model
            found.append((noise.misses(trial)[0], attempt, trial))
            if found[-1][0] < 1.5 * noise.counts[0]:
                break
        return min(found)[2]

    def _logarithmic(self, model: FittedSDE) -> FittedSDE:
        d = len(self.structure.unknown)
        covariance, errors = (symmetric(v[d:], d) for v in (self._targets, self.cells.errors))
        unit = diagonal(covariance).abs().mean(1)
        variances = diagonal(covariance).maximum(0.03 * unit[:, None])
        scales = (variances[:, None] * variances).sqrt()
        logs = identity(d, unit) * (variances / unit[:, None]).log()
        targets = logs.where(identity(d, unit) > 0, (covariance / scales).clamp(-0.9, 0.9))
        precisions = torch.diag_embed(lower_triangle(errors / scales).T.clamp_min(0.2) ** -2)
        noise = replace(
            self._regression.only("noise"),
            targets=(lower_triangle(targets),),
            precisions=(precisions,),
        )
        functions = [replace(f, scale=torch.ones_like(f.scale)) for f in model.noise_functions]
        model = solve(noise, model.with_functions(functions, "noise"), OPTIMIZER, rounds=0).model
        assert isinstance(model, FieldModel)
        return PositiveModel(
            model.structure, model.box, model.drift_functions, model.noise_functions,
            periodic=model.periodic, unit=unit.cpu(), highest=float(logs.max()) + 0.5,
        )  # fmt: skip

    @property
    def _periodic(self) -> bool:
        return bool(self.structure.angles or self.structure.forcing) and not self.structure.gradient

    @functools.cached_property
    def _box(self) -> Tensor:
        return self.source.box.to(self.cells.centres)

    @functools.cached_property
    def _targets(self) -> Tensor:
        values = self.source.kramers_moyal(self.cells.centres)
        return values + self.cells.misses[: len(values)]

    @functools.cached_property
    def _sizes(self) -> tuple[Tensor, Tensor]:
        """Typical values of fⱼ and √Gⱼⱼ. A state without noise gets a little of the others'."""
        d, rows = len(self.structure.unknown), self.source.reported_rows
        drift = self._targets[:d].square().mean(1).sqrt()
        variances = self._targets[rows[d:]].abs().mean(1) if self.structure.noises else 0 * drift
        width = self._box.diff(dim=0)[0, self.structure.unknown]
        return drift, (variances + 0.01 * width**2 * (variances / width**2).mean()).sqrt()

    @functools.cached_property
    def _regression(self) -> Regression:
        (drift, noise), targets = self._sizes, self._targets
        sizes = torch.cat([drift, lower_triangle(noise[:, None] * noise)])
        errors = (self.cells.errors + 0.01 * sizes[:, None])[: len(targets)]
        sets = [
            (t, e)
            for t, e in zip(*(v.tensor_split([len(drift)]) for v in (targets, errors)), strict=True)
            if len(t)
        ]
        precisions = tuple(torch.diag_embed(e.T**-2) for _, e in sets)
        return Regression(
            self.cells.centres[..., None], drift.new_ones(1), tuple(t for t, _ in sets), precisions
        )
