# Non-polynomial Hamiltonians, with a sharp ridge along p + q = 0.
# Cheng, Wang and Cao (2024), Example 5.
states: [p, q]
parameters: {sigma: 0.1}
hamiltonian: (p^2 + p * q + q) / (1 + (p + q)^2)
noise_hamiltonians:
  - sigma * log(1 + p^2 + q^2)
domain: {p: [-4, 4], q: [-4, 4]}
design: {starts: 1200, paths: 100, horizon: 0.5}
evaluation:
  region: {p: [-1, 1], q: [-1, 1]}
  start: [0.5, 0.5]
  duration: 10.0
