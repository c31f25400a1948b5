# The Kubo oscillator: a rotation at a random rate. Cheng, Wang and Cao (2024), Example 2.
states: [p, q]
parameters: {a: 1.0, sigma: 0.15}
hamiltonian: a * (p^2 + q^2)
noise_hamiltonians:
  - sigma * (p^2 + q^2)
domain: {p: [-4, 4], q: [-4, 4]}
design: {starts: 1200, paths: 100, horizon: 1.0}
evaluation:
  region: {p: [-1, 1], q: [-1, 1]}
  start: [1.0, 0.0]
  duration: 10.0
