# The same oscillator as Eq. 20 prints it, with the first noise on the position.
defaults:
  - rayleigh_vdp
  - _self_

diffusion:
  x1: [sqrt(2 * D1) * x1, 0]
  x2: [0, sqrt(2 * D2) * x2]
