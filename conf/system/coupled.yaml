# Two coupled anharmonic oscillators with two noises: a random force on the first, and a random
# frequency of the second.
states: [p1, p2, q1, q2]
parameters: {coupling: 0.25, stiffness: 0.125, force: 0.3, jitter: 0.15}
hamiltonian: (p1^2 + p2^2 + q1^2 + q2^2) / 2 + coupling * q1^2 * q2 + stiffness * (q1^4 + q2^4)
noise_hamiltonians:
  - force * q1
  - jitter * (p2^2 + q2^2)
domain: {p1: [-2, 2], p2: [-2, 2], q1: [-2, 2], q2: [-2, 2]}
design: {starts: 1200, paths: 100, horizon: 0.5}
evaluation:
  region: {p1: [-1, 1], p2: [-1, 1], q1: [-1, 1], q2: [-1, 1]}
  start: [0.5, 0.0, 0.0, 1.0]
  duration: 10.0
