# The smooth basis, with a network for a drift that it cannot follow.
defaults:
  - smooth@smooth
  - mlp@mlp
