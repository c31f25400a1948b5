# Modules of your own, each as {_target_: my_package.MyNet, <its arguments>}.
# A part left null is a smooth series.
_target_: sdeid.runner.modules.TorchModel
drift: null # (n, variables) to (n, states)
diffusion: null # to g, (n, states, noises), or to its diagonal
potential: null # to (n,)
hamiltonian: null
noise_hamiltonians: null # one, or a list
forces: null # to (n, momenta)
