# Four species that compete in a ring, each with its own random growth rate.
states: [n1, n2, n3, n4]
parameters: {a: 0.6, b: 0.2, sigma: 0.2}
drift:
  - n1 * (1 - n1 - a * n2 - b * n4)
  - n2 * (1 - n2 - a * n3 - b * n1)
  - n3 * (1 - n3 - a * n4 - b * n2)
  - n4 * (1 - n4 - a * n1 - b * n3)
diffusion:
  - [sigma * n1, 0, 0, 0]
  - [0, sigma * n2, 0, 0]
  - [0, 0, sigma * n3, 0]
  - [0, 0, 0, sigma * n4]
domain: {n1: [0.2, 1.2], n2: [0.2, 1.2], n3: [0.2, 1.2], n4: [0.2, 1.2]}
design: {starts: 256, horizon: 0.25}
evaluation:
  start: [1.0, 0.4, 0.8, 0.3]
  duration: 5.0
