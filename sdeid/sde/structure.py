"""What may be declared about an SDE without giving away its coefficients."""

from dataclasses import dataclass, field

from sdeid.sde.walls import Wall


@dataclass(frozen=True)
class Structure:
    """All that a learner is told beside the trajectories."""

    states: tuple[str, ...]
    noises: int
    hamiltonian: bool = False  # if so, the states are the momenta and then the positions
    inputs: dict[str, float] = field(default_factory=dict)  # each with its default value
    known: dict[str, str] = field(default_factory=dict)  # noise-free states with a known drift
    walls: tuple[Wall, ...] = ()

    @property
    def dimension(self) -> int:
        return len(self.states)

    @property
    def variables(self) -> tuple[str, ...]:
        return (*self.states, *self.inputs)

    @property
    def unknown(self) -> list[int]:
        """The indices of the states whose equations are to be learnt."""
        return [i for i, name in enumerate(self.states) if name not in self.known]
