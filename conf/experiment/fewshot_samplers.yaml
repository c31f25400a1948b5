# @package _global_
# Few-shot paper, Figures 1, 3, 4, 6 and 7: every sampler on both systems.
defaults:
  - override /system: grazing
  - override /learner: spinode

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      system: grazing,rayleigh_vdp
      sampler: grid,random,rar,rad,rmas,variance
      seed: range(10)
