_target_: sdeid.learners.quadrature.Quadrature
rule: ${default:} # simpson, or gauss<n> for any n up to 20
hamiltonian: ${default:} # false learns plain drift and diffusion, even of a Hamiltonian system
paper:
  width: 16
  initialisation: quadrature
  epochs: 20000
  learning_rate: 0.001
  method: midpoint
  step: 0.001
