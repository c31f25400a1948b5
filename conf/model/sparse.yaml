# A short equation, selected from these candidates. For learner=transition.
_target_: sdeid.models.sparse.Sparse
degree: null # of the drift; null is 5 in one variable, 4 in two, 3 up to six, and then 2
noise_degree: ${default:} # of G
harmonics: ${default:} # of each angle
terms: [] # more candidates, such as [tanh(x), 1/x]
