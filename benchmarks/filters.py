"""Single passes of the filter: with blur over without it, and beside statsmodels."""

from dataclasses import replace

import numpy as np
import statsmodels.api as sm
from chain import LENGTH, STEP, tracks
from scipy import linalg, signal
from timing import fastest

import sdeid
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.data.reading import read
from sdeid.models.sparse import Sparse
from sdeid.statespace.likelihood import Likelihood
from sdeid.statespace.linearisation import Linearisation
from sdeid.statespace.observation import MotionBlur, ObservationModel
from sdeid.statespace.smoother import smooth

ROWS = 100_000


def blur(d):
    """The likelihood, with the score and the information of every candidate term."""
    data = list(tracks(d, 30_000 // LENGTH).swapaxes(0, 1))
    plain, rows = sdeid.fit(data, dt=STEP).state_space, read(data, STEP).tracks
    structure, box = plain.sde.structure, plain.sde.box
    candidates = [*Sparse().drift(structure, box), *Sparse().noise(structure, box)]
    for own, every in zip(plain.sde.functions(), candidates, strict=True):
        every.theta[[every.library.index(term) for term in own.library]] = own.theta
    plain = plain.with_functions(candidates)
    blurred = replace(plain, observation=ObservationModel((MotionBlur(0.8 * STEP, STEP),)))
    flow = ResidualDiagnostics.of(plain, rows).discretisation
    without, within = (
        fastest(lambda model=model: Likelihood.of(rows, model).at(model, flow))
        for model in (plain, blurred)
    )
    print(f"d={d}: {without:.3f} s plain, {within:.3f} s with blur, {within / without:.1f}x")


def linear(count, hidden):
    """Noisy rows of one linear process, or exact ones of a sum of two."""
    rng, dt = np.random.default_rng(0), 0.1
    shape = count, ROWS // count
    fast, slow = (signal.lfilter([1], [1, -a], rng.normal(size=shape)) for a in (0.7, 0.97))
    rows = list(slow + (fast if hidden else rng.normal(size=shape)))
    sde = sdeid.fit(rows, dt=dt, hidden=int(hidden), degree=1, noise_degree=0, vary=False)
    model, d = sde.state_space, 1 + hidden
    zero = 0 * model.sde.box[:1].T
    _, jacobian, covariance = near = Linearisation.of(model.sde, zero, 1 + zero[:, 0])
    flow, shift, added = (own[0].numpy() for own in near.transition(zero.new_tensor([dt])))
    centre = linalg.solve(np.eye(d) - flow, shift)
    stationary = linalg.solve_continuous_lyapunov(jacobian.numpy(), -covariance.numpy())

    def peer(y):
        own = sm.tsa.statespace.MLEModel(y, k_states=d)
        own["design"], own["obs_cov"] = np.eye(1, d), model.observation.variance(zero[:1]).numpy()
        own["transition"], own["state_intercept"] = flow, shift
        own["selection"], own["state_cov"] = np.eye(d), added
        own.initialize_known(centre, stationary)
        own.ssm.set_smoother_output(0, smoother_state=True, smoother_state_cov=True)
        return own.ssm

    ours = ResidualDiagnostics.of_all(model, read(rows, dt).tracks)
    peers = [peer(y) for y in ours.tracks.states.numpy().reshape(shape)]
    theirs = np.concatenate([p.smooth().smoothed_state[-1] for p in peers])
    means = smooth(ours.likelihood, model, ours.discretisation)[0][-1].numpy()
    apart = np.std(means - theirs) / means.std()
    print(f"{count} track(s), {d} state(s): the smoothed means differ by {apart:.1e}")
    for name, own, other in (
        ("filter", lambda: ours.likelihood.probes(model, ours.discretisation), "loglike"),
        ("smoother", lambda: smooth(ours.likelihood, model, ours.discretisation), "smooth"),
    ):
        a, b = fastest(own), fastest(lambda other=other: [getattr(p, other)() for p in peers])
        print(f"  {name}: {a:.3f} s, statsmodels {b:.3f} s, {b / a:.1f}x")


if __name__ == "__main__":
    for d in (2, 6):
        blur(d)
    for hidden in (False, True):
        for count in (100, 1):
            linear(count, hidden)
