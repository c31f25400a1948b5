"""An observation design: how many paths are recorded, and when."""

from dataclasses import dataclass, replace

from sdeid.errors import SdeidError, is_number, require_count, require_positive


@dataclass(frozen=True)
class Design:
    starts: int = 1200
    paths: int = 100  # from each start
    horizon: float = 1.0
    fractions: tuple[float, ...] = (1.0,)  # the times after 0, as shares of the horizon
    perturbation: float = 0.0  # the deviation of a normal error in each path's start
    noise: float = 0.0  # the deviation of a normal error in each recorded value
    reduced: bool = False  # keep only each cloud's moments
    graded: bool = False  # shorten the horizon at the starts where the system is fast
    common_noise: bool = (
        False  # the second half of the starts repeats the first half's Wiener paths
    )

    def __post_init__(self) -> None:
        require_count("design.starts", self.starts, least=2)
        require_count("design.paths", self.paths)
        require_positive("design.horizon", self.horizon)
        if self.perturbation:
            require_positive("design.perturbation", self.perturbation)
        if self.noise:
            require_positive("design.noise", self.noise)
        if not self.fractions or not all(is_number(x) and 0 < x <= 1 for x in self.fractions):
            raise SdeidError("List design.fractions as shares of the horizon, above 0 and up to 1.")

    def observed_at(self, fractions: list[float]) -> "Design":
        return replace(self, fractions=tuple(share for share in fractions if share > 0))

    def evenly(self, steps: int) -> "Design":
        require_count("design.steps", steps, most=1_000_000)
        return self.observed_at([k / steps for k in range(steps + 1)])

    @property
    def times(self) -> list[float]:
        return [0.0, *(self.horizon * share for share in sorted(set(self.fractions)))]
