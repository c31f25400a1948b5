_target_: sdeid.learners.shnn.SHNN
paper:
  width: 16
  initialisation: quadrature
  epochs: 50000
  learning_rate: 0.001
  method: midpoint
  step: 0.001
