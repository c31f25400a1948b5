# The harmonic oscillator, without noise. Cheng, Wang and Cao (2024), Example 1.
states: [p, q]
parameters: {k: 1.0}
hamiltonian: (p^2 + k * q^2) / 2
domain: {p: [-4, 4], q: [-4, 4]}
design: {starts: 1200, paths: 1, horizon: 1.6} # the paper's h is half the horizon
evaluation:
  region: {p: [-3, 3], q: [-3, 3]}
  start: [1.0, 0.0]
  duration: 20.0
