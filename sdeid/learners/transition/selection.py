"""Which terms may change, as a fit goes on."""

import math
from dataclasses import dataclass, field

from sdeid.learners.transition.likelihood import Point
from sdeid.learners.transition.proposal import Proposal, propose

FAR = 0.05  # a step of this ½χ² an observation changes the very size of the residuals
NEAR = 10.0  # ½χ² in all
FIRST_DEGREE = 3.0
MOST_CHOICES = 12


@dataclass
class Selection:
    """From a blank start the candidates are let in by stages. G's wait until the drift is nearly
    right, since the residuals of a wrong drift say nothing about the noise. High powers come last,
    or they would latch on to the farthest points."""

    active: bool = True
    drift_only: bool = False
    degree: float = math.inf
    _choices: list[list[bool]] = field(default_factory=list)

    @classmethod
    def from_blank(cls) -> "Selection":
        return cls(drift_only=True, degree=FIRST_DEGREE)

    @property
    def open(self) -> bool:
        return self.degree == math.inf

    def propose(self, point: Point) -> Proposal:
        proposal = self._propose(point)
        if self.drift_only and proposal.distance < FAR * point.count:
            self.drift_only = False
            proposal = self._propose(point)
        if not (self.drift_only or self.open) and proposal.distance < NEAR + proposal.effective_dof:
            self.degree = math.inf
            proposal = self._propose(point)
        return proposal

    def changes(self, point: Point, proposal: Proposal) -> int:
        """How many terms come or go. Selection ends if it goes round in circles."""
        chosen = proposal.estimate.theta() != 0
        if count := int((chosen != (point.estimate.theta() != 0)).sum()):
            self._choices.append(chosen.tolist())
            if self._choices.count(self._choices[-1]) > 2 or len(self._choices) > MOST_CHOICES:
                self.active = False
        return count

    def _propose(self, point: Point) -> Proposal:
        functions = point.estimate.model.functions("drift" if self.drift_only else "both")
        return propose(point, len(functions) * self.active, self.degree)
