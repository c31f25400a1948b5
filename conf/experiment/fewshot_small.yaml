# @package _global_
# Few-shot paper, Figures 3 and 4 as published: its estimator and residuals, on the figures' domain.
defaults:
  - override /system: grazing_small
  - override /learner: spinode

sampler:
  residual: truth
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      preset: paper
      sampler: rar,rmas
