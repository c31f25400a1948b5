mode: train
run: null
seed: 0
device: cpu
plots: false
sweep_plots: false
score: rmse
preset: smoke
system:
  states:
  - p
  - q
  parameters:
    a: 1.0
    sigma: 0.15
  hamiltonian: a * (p^2 + q^2)
  noise_hamiltonians:
  - sigma * (p^2 + q^2)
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
    - 1.0
    - 0.0
    duration: 10.0
learner:
  _target_: sdeid.learners.quadrature.Quadrature
  rule: gauss3
  hamiltonian: true
  paper:
    width: 16
    initialisation: quadrature
    epochs: 20000
    learning_rate: 0.001
    method: midpoint
    step: 0.001
model:
  _target_: sdeid.models.smooth.Smooth
  max_terms: 15
optimizer:
  _target_: sdeid.optim.levenberg_marquardt.LevenbergMarquardt
  iterations: 30
  tolerance: 0.2
sampler:
  _target_: sdeid.sampling.uniform.Uniform
  budget: 100
  initial: null
  batch: null
  threshold: null
  residual: data
  withheld: 0.0
design:
  paths: 16
  horizon: null
  fractions: null
  shared: false
  perturbation: null
simulation:
  method: null
  step: null
evaluation:
  region: null
  start: null
  duration: 2.0
  cloud: null
  escape: null
  density: null
