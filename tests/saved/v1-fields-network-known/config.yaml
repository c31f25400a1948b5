mode: train
run: null
seed: 0
device: cpu
plots: false
sweep_plots: false
score: rmse
preset: paper
system:
  states:
  - p
  - q
  parameters:
    k: 4.0
    a: 0.5
    b: 0.2
  hamiltonian: p^2 / 2 - k * cos(q)
  noise_hamiltonians:
  - a * q + b * sin(q)
  known:
  - q
  domain:
    p:
    - -4
    - 4
    q:
    - -4
    - 4
  design:
    starts: 1200
    paths: 100
    horizon: 1.0
  evaluation:
    region:
      p:
      - -1
      - 1
      q:
      - -1
      - 1
    start:
    - 0.0
    - 1.0
    duration: 10.0
learner:
  _target_: sdeid.learners.likelihood.Likelihood
  hamiltonian: false
  lag: 0.01
  known_at: 1.0
  paper:
    lag: 0.01
    known_at: 1.0
    width: 50
    depth: 2
    activation: elu
    initialisation: torch
    epochs: 200
    learning_rate: 0.01
    batch_size: 32
    step: 0.001
model:
  _target_: sdeid.models.mlp.MLP
  width: 4
  depth: 2
  activation: elu
  initialisation: torch
optimizer:
  _target_: sdeid.optim.adam.Adam
  epochs: 2
  learning_rate: 0.01
  batch_size: 32
sampler:
  _target_: sdeid.sampling.uniform.Uniform
  budget: 40
  initial: null
  batch: null
  threshold: null
  residual: data
  withheld: 0.0
design:
  paths: null
  horizon: null
  fractions: null
  shared: false
  perturbation: null
simulation:
  method: null
  step: 0.01
evaluation:
  region: null
  start: null
  duration: null
  cloud: null
  escape: null
  density: null
