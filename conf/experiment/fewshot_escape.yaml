# @package _global_
# Few-shot paper, Figure 5: escape by the boundary-value problem and by Monte Carlo.
defaults:
  - override /system: grazing
  - override /learner: spinode

evaluation:
  escape: {paths: 4000}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampler: random,rmas,variance
