_target_: sdeid.learners.likelihood.Likelihood
hamiltonian: ${default:} # true fits H0 and H1 where the system has them
lag: ${oc.select:learner.${preset}.lag,null} # null is a hundredth of the horizon
known_at: ${oc.select:learner.${preset}.known_at,${default:}}
paper:
  lag: 0.01
  known_at: 1.0
  width: 50
  depth: 2
  activation: elu
  initialisation: torch
  epochs: 200
  learning_rate: 0.01
  batch_size: 32
  step: 0.001
