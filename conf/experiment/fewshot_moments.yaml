# @package _global_
# Few-shot paper, Figure 9: a perturbed start's moments, and the drift and noise learnt from such.
defaults:
  - override /system: rayleigh_vdp
  - override /learner: spinode

design:
  perturbation: 0.25
evaluation:
  start: [2.1, -1.9]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampler: grid,rmas
