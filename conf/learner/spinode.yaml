_target_: sdeid.learners.spinode.Spinode
hamiltonian: ${oc.select:learner.${preset}.hamiltonian,${default:}} # where the system has that structure
steps: ${default:} # even intervals over the horizon
sigma_lambda: ${oc.select:learner.${preset}.sigma_lambda,null} # null is 3 - d
centre_weight: ${oc.select:learner.${preset}.centre_weight,${default:}} # 1 - alpha^2 + beta
skewed: ${oc.select:learner.${preset}.skewed,${default:}} # match third moments too
paper:
  skewed: false
  hamiltonian: false
  sigma_lambda: 1.0
  centre_weight: 2.999999
  width: 150
  depth: 2
  epochs: 10 # a round
  # The paper does not state these five. They are those of SPINODE's code.
  activation: silu
  initialisation: xavier
  learning_rate: 0.001
  batch_size: 32
  patience: 10
  method: euler
  step: 0.01
