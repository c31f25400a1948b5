"""sdeid's integrators beside torchsde's, each at the largest step that meets one strong error."""

import torch
import torchsde
from timing import fastest

import sdeid
from sdeid.sde.simulation import Simulator

PATHS, ERROR, FINEST = 120_000, 3e-3, 2048
SPAN = torch.tensor([0.0, 1.0], dtype=torch.float64)
PEER_METHODS = {"srk": "ito", "milstein": "ito", "heun": "stratonovich", "midpoint": "stratonovich"}


class Peer:
    """The systems written by hand for torchsde, so that it pays nothing for our formulas."""

    noise_type = "scalar"

    def __init__(self, name, sde_type):
        self.kubo, self.sde_type = name == "kubo", sde_type

    def f(self, t, y):
        p, q = y.unbind(1)
        if not self.kubo:
            return torch.stack([-4 * q.sin(), p], dim=1)
        turn = torch.stack([-2 * q, 2 * p], dim=1)
        return turn - 0.045 * y if self.sde_type == "ito" else turn

    def g(self, t, y):
        p, q = y.unbind(1)
        rows = [-0.3 * q, 0.3 * p] if self.kubo else [-0.5 - 0.2 * q.cos(), 0 * p]
        return torch.stack(rows, dim=1)[..., None]


def compare(name):
    system = sdeid.system(name)
    torch.manual_seed(0)
    starts = 8 * torch.rand(PATHS, 2, dtype=torch.float64) - 4
    few = starts[:500]
    wiener = torchsde.BrownianInterval(
        0, 1, (500, 1), torch.float64, entropy=0, levy_area_approximation="space-time"
    )

    def peer(method, steps, y=few, bm=wiener):
        sde = Peer(name, PEER_METHODS[method])
        return torchsde.sdeint(sde, y, SPAN, bm=bm, method=method, dt=1 / steps)[-1]

    def ours(method, steps):
        def pieces():
            for k in range(steps):
                change, integral = wiener(k / steps, (k + 1) / steps, return_U=True)
                yield change.T
                if method == "rk4_levy":
                    yield (integral * steps - change / 2).T

        noise = pieces()
        walk = Simulator(method, 1 / steps).walk(system, few.T, [0, 1], lambda h: next(noise))
        return list(walk)[-1].T

    reference = peer("srk", FINEST)

    def steps_needed(solve, method):
        for steps in (round(4 * 2 ** (k / 2)) for k in range(17)):
            if (solve(method, steps) - reference).square().sum(1).mean().sqrt() <= ERROR:
                return steps
        return None

    rows = []
    for method in PEER_METHODS:
        if steps := steps_needed(peer, method):
            seconds = fastest(lambda m=method, n=steps: peer(m, n, starts, None), repeats=2)
            rows.append(("torchsde", method, steps, seconds))
    for method in ("rk4", "rk4_levy", "midpoint"):
        if steps := steps_needed(ours, method):
            seconds = fastest(
                lambda m=method, n=steps: system.simulate(starts, SPAN, method=m, step=1 / n)
            )
            rows.append(("sdeid", method, steps, seconds))
    return rows


def main():
    for name in ("kubo", "pendulum"):
        rows = compare(name)
        best = min(seconds for library, _, _, seconds in rows if library == "torchsde")
        for library, method, steps, seconds in rows:
            print(
                f"{name}, {library} {method}: {steps} steps, {seconds:.3f} s, {best / seconds:.1f}x"
            )


if __name__ == "__main__":
    main()
