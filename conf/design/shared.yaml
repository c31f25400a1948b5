# One data set for all learners: with the same seed, each is given the very same paths.
defaults:
  - own
  - _self_

shared: true
# A short lag, the nodes of gauss3, gauss2 and simpson, and the end.
fractions: [0.01, 0.1127016653792583, 0.21132486540518713, 0.5, 0.7886751345948129, 0.8872983346207417, 1.0]
