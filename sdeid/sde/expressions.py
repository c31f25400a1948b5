"""An SDE's coefficients as SymPy expressions."""

import functools
from dataclasses import dataclass, field

import sympy


@dataclass(frozen=True, repr=False)
class Expressions:
    """dx = f dt + g dW in Itô's sense, with G = g gᵀ and D = G/2. Each is a matrix with a row for
    each state."""

    variables: tuple[sympy.Symbol, ...]  # the states, the inputs and any time
    f: sympy.Matrix
    noise: sympy.Matrix  # as it was given
    by_covariance: bool  # whether that is G rather than g
    # What the drift and the noise were derived from, such as H0, H1, F[p] or U.
    sources: dict[str, sympy.Expr] = field(default_factory=dict)

    @functools.cached_property
    def G(self) -> sympy.Matrix:
        return self.noise if self.by_covariance else self.noise * self.noise.T

    @property
    def D(self) -> sympy.Matrix:
        return self.G / 2

    @functools.cached_property
    def g(self) -> sympy.Matrix:
        """Where only G was given, its Cholesky factor. Any rotation of that would do as well."""
        if not self.by_covariance:
            return self.noise
        if self.G.is_diagonal():
            return self.G.applyfunc(sympy.sqrt)
        factor = sympy.zeros(self.G.rows)
        for k in range(self.G.rows):  # SymPy's own refuses a G of low rank
            column = self.G[:, k] - factor * factor[k, :].T
            if not (column[k].is_zero or column[k].is_negative):
                factor[k:, k] = column[k:, :] / sympy.sqrt(column[k])
        return factor

    def with_plain_symbols(self) -> "Expressions":
        """The package's symbols are declared real, and so differ from a user's Symbol("x")."""
        plain = {symbol: sympy.Symbol(symbol.name) for symbol in self.variables}
        sources = {label: source.xreplace(plain) for label, source in self.sources.items()}
        f, noise = self.f.xreplace(plain), self.noise.xreplace(plain)
        return Expressions(tuple(plain.values()), f, noise, self.by_covariance, sources)

    def __repr__(self) -> str:
        noise = f"{'G' if self.by_covariance else 'g'}={self.noise.tolist()}"
        return f"Expressions(variables={self.variables}, f={list(self.f)}, {noise})"
