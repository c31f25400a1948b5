# @package _global_
# Few-shot paper, taken apart: how much of the gain is the sampler's, and how much the estimator's.
defaults:
  - override /system: grazing
  - override /learner: spinode

plots: false
sweep_plots: true
sampler:
  residual: truth
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      system: grazing,rayleigh_vdp
      preset: paper,default
      sampler: random,rmas
      seed: range(3)
