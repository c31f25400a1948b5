# @package _global_
# Few starts, with the paper's 250,000 observations a start spent on more paths and fewer times.
defaults:
  - override /system: grazing
  - override /learner: spinode

plots: false
sweep_plots: true
learner:
  steps: 5
design:
  paths: 50000
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampler: random,rmas,variance
      sampler.budget: 25,40
      seed: range(10)
