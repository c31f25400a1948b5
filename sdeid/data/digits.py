"""How finely numbers were written."""

import numpy as np

_LOOKED_AT = 10_000  # values
_NEGLIGIBLE = 1e-5  # of a usual change


def last_digit(values: np.ndarray, change: float, origin: float = 0.0) -> np.ndarray:
    """The unit of each value's last decimal, its last significant digit, or a 32-bit float's.

    `change` is the usual one from row to row. The numbers in the file were `origin + values`.
    """
    some = slice(None, None, 1 + len(values) // _LOOKED_AT)

    def largest_unit(numbers: np.ndarray, units: np.ndarray | float) -> float:
        for k in range(12):
            rest = np.abs((numbers / units).round(k) * units - numbers)
            if not (rest >= _NEGLIGIBLE * change).any():
                return 10.0**-k
        return 0.0

    size, coarsest = np.abs(values + origin), 10 ** np.ceil(np.log10(change))
    decade = 10 ** np.floor(np.log10(size.clip(_NEGLIGIBLE * change)))
    decimal = coarsest * largest_unit(values[some], coarsest)
    significant = decade * largest_unit(values[some] + origin, decade[some])
    single = np.minimum(2 * np.finfo("f").eps * size, 0.01 * change)
    return np.maximum(significant, single).clip(decimal)
