"""What an SDE is, how it is written as formulas, and how it is integrated.

Inside the package, arrays put components first and points last: states are (d, ...), and a
diffusion matrix is (d, noises, ...). Each component is then contiguous, which makes arithmetic
on many low-dimensional points several times faster. *Points* are states followed by inputs,
and then by the time if the SDE is timed.
"""
