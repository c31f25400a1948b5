_target_: sdeid.learners.transition.learner.Transition
hamiltonian: ${default:} # where the system, or hamiltonian=true, declares that structure
order: ${order}
exposure: ${exposure}
measurement_noise: ${measurement_noise}
period: ${period}
trend: ${trend}
resolution: ${resolution}
clipping: ${clipping}
hidden: ${hidden}
regimes: ${regimes}
jumps: ${jumps}
outliers: ${outliers}
volatility: ${volatility}
vary: ${vary}
