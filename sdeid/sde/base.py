"""The SDE: one type for true systems and fitted models."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.sde.chains import Changes, Volatility
from sdeid.sde.clock import as_times
from sdeid.sde.dynamics import Dynamics
from sdeid.sde.inputs import InputPath, as_numbers, input_columns
from sdeid.sde.latent import Jumps
from sdeid.sde.matrices import outer
from sdeid.sde.simulation import Simulator, divergence_warning


class SDE(Dynamics):
    """The methods that users call. They take one point a row, and return NumPy arrays unless they
    were given tensors. `u` holds the inputs, by name or in order. `t` is one time or one for each
    row, as numbers or dates; only a timed SDE needs it.
    """

    @property
    def schedule(self) -> Mapping[str, Callable[[Tensor], Tensor]]:
        """The inputs whose default is a function of time."""
        return {}

    @property
    def switching(self) -> Any:
        """The rates from each regime to each other one, in a matrix whose rows sum to zero."""
        chain = self.latent.chain
        return (
            chain.generator() if chain and chain.switches_regimes else torch.zeros(1, 1)
        ).numpy()

    @property
    def jumps(self) -> Jumps | None:
        """Their `rate`, and the `means` and `variances` of their sizes; None if there are none."""
        return self.latent.jumps

    @property
    def volatility(self) -> Volatility | None:
        """The `rate` and the `deviation` of the hidden h that scales the noise, if there is one."""
        return self.latent.chain if isinstance(self.latent.chain, Volatility) else None

    def drift(self, x: Any, u: Any = None, t: Any = None) -> Any:
        """The Itô drift: (n, d) to (n, d)."""
        return self._at(x, u, self.ito_drift, t)

    def diffusion(self, x: Any, u: Any = None, t: Any = None) -> Any:
        """g: (n, d) to (n, d, noises). Data fix it only up to a rotation of the noises."""
        return self._at(x, u, lambda points: self.coefficients(points)[1], t)

    def covariance(self, x: Any, u: Any = None, t: Any = None) -> Any:
        """G = g gᵀ, positive semi-definite: (n, d) to (n, d, d)."""
        return self._at(x, u, lambda points: outer(self.coefficients(points)[1]), t)

    def hamiltonians(self, x: Any, u: Any = None, t: Any = None) -> Any:
        """H0, H1, ..., each up to a constant: (n, d) to (n, 1 + noises), for states (p, q)."""
        return self._at(x, u, self.energies, t)

    def forces(self, x: Any, u: Any = None, t: Any = None) -> Any:
        """The forces on the momenta that no Hamiltonian gives: (n, d) to (n, d / 2)."""
        return self._at(x, u, self.force_field, t)

    def potential_energy(self, x: Any, u: Any = None, t: Any = None) -> Any:
        """The U of a drift −∇U: (n, d) to (n,). Data fix it only up to a constant."""
        return self._at(x, u, self.potential_field, t)

    def simulate(
        self,
        x0: Any,
        times: Any,
        seed: int = 0,
        u: Any = None,
        method: str | None = None,
        step: float | None = None,
    ) -> Any:
        """One path from each row of `x0`, which holds the states at `times[0]`: (times, n, d).

        `u`, or any input in it, may also be a function of time, or have a value for each time along
        a first axis: (times, n or 1, inputs), or (times, n or 1) by name. A path that diverges is
        NaN from there on, with a warning; if all do, it is an error.
        """
        instants = as_times(times, self.structure.time_unit)
        if instants.ndim != 1 or not len(instants) or not (instants.diff() > 0).all():
            raise SdeidError("Give the times as one increasing list, starting with that of x0.")
        clock, inputs = instants.tolist(), InputPath(u, len(instants))

        def paths(points: Tensor) -> Tensor:
            def forcing(held: Tensor, part: slice, row: int, t: float) -> Tensor:
                return self._conditions(inputs.at(row, t), t, points.T).T[:, part, None]

            varies = inputs.varies or self.schedule
            simulator = self.integrator(method, step)
            states = simulator.run(self, points, clock, seed, forcing if varies else None)
            if share := float(states[-1, 0].isnan().double().mean()):
                warnings.warn(divergence_warning(share), RuntimeWarning, stacklevel=4)
            return states

        return self._at(x0, inputs.at(0, clock[0]), paths, clock[0], axis=1)

    def integrator(self, method: str | None, step: float | None) -> Simulator:
        """What makes its paths. With noise, `rk4_levy` is far more accurate than `rk4` at equal
        cost, since it follows the Wiener path within a step."""
        if not method and self.default_method == "rk4" and self.structure.noises:
            method = "rk4_levy"
        return Simulator(method, step)

    # The names below are the interface that torchsde.sdeint expects.
    sde_type = "ito"

    @property
    def noise_type(self) -> str:
        return "scalar" if self.structure.noises <= 1 else "general"

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.drift(y, t=t)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.diffusion(y, t=t) if self.structure.noises else 0 * y[..., None]

    def _at(
        self, x: Any, u: Any, compute: Callable[[Tensor], Tensor], t: Any = None, axis: int = 0
    ) -> Any:
        """Check the user's arrays once, and move between their layout and the package's."""
        states = as_numbers(x, "The states")
        names = self.structure.states
        if states.ndim not in (1, 2) or states.shape[-1] != len(names):
            raise SdeidError(
                f"The states have shape {tuple(states.shape)}. "
                f"Give an array of shape (n, {len(names)}), with columns {', '.join(names)}."
            )
        rows = torch.atleast_2d(states).double()
        points = torch.cat([rows, self._conditions(u, t, rows)], dim=1).T.contiguous()
        result = compute(points)
        result = result.movedim(-1, axis) if states.ndim == 2 else result[..., 0]
        if not isinstance(x, Tensor):
            return result.contiguous().numpy()
        return result.to(x.dtype) if x.is_floating_point() else result

    def points(self, x: Any, u: Any = None, t: Any = None) -> Tensor:
        """States (n, d), inputs and times, as the package's (variables, n)."""
        return self._at(as_numbers(x, "The states").double(), u, lambda points: points, t, axis=1)

    def _conditions(self, u: Any, t: Any, rows: Tensor) -> Tensor:
        """The columns that follow the states: the inputs, and then the time if the SDE is timed."""
        structure = self.structure
        if structure.timed and t is None:
            if structure.trend or structure.forcing or isinstance(self.latent.chain, Changes):
                raise SdeidError("This SDE depends on time. Give t, once or for each row.")
            t = 0.0  # it is one regime of a process that changes, and is itself steady
        if t is None or not (structure.timed or self.schedule):
            return input_columns(u, structure.inputs, rows)
        times = as_times(t, structure.time_unit).to(rows).flatten()
        if len(times) not in (1, len(rows)):
            raise SdeidError(
                f"t has {len(times)} times for {len(rows)} rows. Give one, or one each."
            )
        scheduled = {name: formula(times) for name, formula in self.schedule.items()}
        columns = input_columns(u, structure.inputs | scheduled, rows)
        if not structure.timed:
            return columns
        return torch.cat([columns, times.expand(len(rows))[:, None]], dim=1)
