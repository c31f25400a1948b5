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
    k: 1.0
  hamiltonian: (p^2 + k * q^2) / 2
  domain:
    p:
    - -4
    - 4
    q:
    - -4
    - 4
  design:
    starts: 1200
    paths: 1
    horizon: 1.6
  evaluation:
    region:
      p:
      - -3
      - 3
      q:
      - -3
      - 3
    start:
    - 1.0
    - 0.0
    duration: 20.0
learner:
  _target_: sdeid.learners.shnn.SHNN
  paper:
    width: 16
    initialisation: quadrature
    epochs: 50000
    learning_rate: 0.001
    method: midpoint
    step: 0.001
model:
  _target_: sdeid.models.mlp.MLP
  width: 4
  depth: 1
  activation: tanh
  initialisation: quadrature
optimizer:
  _target_: sdeid.optim.adam.Adam
  epochs: 2
  learning_rate: 0.001
  batch_size: null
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
  method: midpoint
  step: 0.01
evaluation:
  region: null
  start: null
  duration: null
  cloud: null
  escape: null
  density: null
