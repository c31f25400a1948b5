# @package _global_
# Few-shot paper, Figures 3 and 4 as published: its estimator and residuals, on the figures' domain.
defaults:
  - override /system: grazing_small
  - override /learner: spinode
  - override /preset: paper

sampler:
  residual: truth
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampler: rar,rmas
