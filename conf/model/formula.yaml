# Formulas of your own, whose unknown names are constants to fit. For learner=transition.
_target_: sdeid.models.formula.Formulas
drift: null # as in a system's file; a part left null is selected from terms
potential: null
diffusion: null
convention: null # ito, or stratonovich
hamiltonian: null
noise_hamiltonians: null
forces: null
start: null # {name: value}; the search for a constant otherwise starts from 1
