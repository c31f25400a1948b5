"""Each figure's heading and caption on the page, by the name of its file."""

CAPTIONS = {
    "recording": (
        "The recording, and a simulation",
        "On the right the model runs from the same start, with noise of its own. The two should "
        "look alike, but not the same. Regimes and unrecorded states on the left are the "
        "smoother's. Long tracks are thinned.",
    ),
    "landscape": (
        "The landscape",
        "The potential is −ln of the stationary density, so the process spends most time where it "
        "is low. With two states, arrows show the direction of the drift, and a state stands "
        "still on its nullcline. A model that changes with time is frozen at the times named. "
        "If paths can leave a well for good, the potential is that of the ones that stay.",
    ),
    "rates": (
        "Drift and noise",
        "The model with its 95% band, over estimates from bins of the data. The band allows for "
        "the terms that were dropped. With several variables and data, both are means over the "
        "rows in each bin, so the line need not be smooth. Any jumps are not part of f or G.",
    ),
    "forecast": (
        "Forecast",
        "The end of a track, and where its next measurements may lie. The bands allow for "
        "the noise, and for the uncertainty of the present state and of the equation.",
    ),
    "long_run": (
        "The long run",
        "The density and the autocorrelation of the data, and of a simulation of the model with "
        "the same measurement noise but no blur. They need not agree if the data last only a few "
        "correlation times.",
    ),
    "residuals": (
        "Checks",
        "If the model fits, its whitened residuals are uncorrelated and normal, a refit to fewer "
        "rows changes nothing, and the residuals' size stays at 1 over time. Bars are 95% "
        "intervals. Where G varies much within a step, the quantiles bend even without jumps; the "
        "verdict allows for that.",
    ),
    "individuals": (
        "The tracks' own constants",
        "Each track's value with its 95% interval, drawn towards the others by as much as its "
        "own rows leave open; and the median with its interval. Of many tracks, a share is shown.",
    ),
    "network": (
        "Who drives whom",
        "A square means that the column's state is in the row's drift. Red pushes the target up as "
        "the source rises, and blue pushes it down. network.csv lists the edges.",
    ),
    "pair_force": (
        "The pair force",
        "The drift that one particle gives to another, with its 95% band; and how often each "
        "distance occurs. It is zero beyond the plotted range.",
    ),
    "unit_residuals": (
        "Checks",
        "If the model fits, each state's whitened residuals are uncorrelated in time, and have a "
        "normal variable's kurtosis of 3.",
    ),
    "suggestion": (
        "Where to measure next",
        "The estimated error of the model so far, the starts taken, and those to take next.",
    ),
    "loss": (
        "Loss",
        "The loss during the fit. Where it is a χ², a value near 1 means that the model explains "
        "the data.",
    ),
    "sampling": (
        "Sampling",
        "The error by round, the starts on the drift, and the residual summed over the "
        "rounds. For a simulator the drift is the model's.",
    ),
    "moments": (
        "Perturbed starts",
        "The true system's mean and variance from the predicted path's start, with and without the "
        "design's perturbation.",
    ),
    "hamiltonians": (
        "Hamiltonians",
        "The Hamiltonians and their errors, up to a constant in each and the sign or rotation of "
        "the noises, which no data can fix.",
    ),
    "gradients": (
        "Gradients",
        "The Hamiltonians' slopes, along lines through the predicted path's start.",
    ),
    "coefficients": (
        "Drift and noise",
        "The Itô drift and the noise amplitude, along lines through the predicted path's start. "
        "At most four states are shown.",
    ),
    "paths": ("Paths", "The true and the predicted path from one start, under the same noise."),
    "densities": ("Spread", "The density of a position at later times, from a cloud of starts."),
    "energy": (
        "Energy",
        "The mean of the true H0 along paths from one start, with its 95% band. A path that leaves "
        "the domain keeps the energy that it left with.",
    ),
    "symplectic": (
        "Symplectic defect",
        "How far the flow's Jacobian M is from keeping the symplectic form J. Without forces, the "
        "true system's curve is the integrator's own error.",
    ),
    "poincare": (
        "Poincaré section",
        "Orbits without noise, from the same starts in each panel. A colour follows one orbit.",
    ),
    "held_out": (
        "Held-out starts",
        "The simulator's paths from starts that the fit never saw, at the horizon, against the "
        "model's prediction. Bars are 95% intervals.",
    ),
    "snapshots": (
        "Snapshots",
        "Each snapshot's mean and deviation with 95% intervals, and those of the model's paths "
        "from the first snapshot alone.",
    ),
    "escape": (
        "Escape",
        "The probability of leaving through the lower end first, and the mean exit time.",
    ),
    "stationary": ("Stationary density", "Where the true system and the model spend their time."),
    "bifurcation": (
        "Bifurcation",
        "The density's highest peak against an input. A vertical line marks a change of shape.",
    ),
    "metrics": ("Comparison", "Each seed is a dot, and the bar is their mean."),
    "rounds": (
        "Rounds",
        "The error against the number of starts. A band is one deviation over the seeds.",
    ),
}
