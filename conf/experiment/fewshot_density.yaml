# @package _global_
# Few-shot paper, Figure 8: stationary densities and the P-bifurcation.
defaults:
  - override /system: rayleigh_vdp_wide
  - override /learner: spinode

sampler:
  budget: 465
design:
  horizon: 1.0 # the density depends on a weak damping, which shows only over longer times
evaluation:
  density:
    box: {x1: [0, 4], x2: [-4, 4]}
    at: {D2: [0.005, 0.05]}
    scan: 10
    bins: 20
    paths: 12000
    duration: 600.0
    step: 0.2
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampler: random,rmas,variance
