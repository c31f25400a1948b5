"""`model=sparse`: the candidate terms from which a fit selects a short equation."""

import functools
import itertools
import math
from dataclasses import dataclass, field

import sympy
from torch import Tensor

from sdeid.errors import SdeidError, require_count
from sdeid.models.chebyshev import up_to_degree
from sdeid.models.terms import Terms
from sdeid.sde import formulas
from sdeid.sde.boxes import volume_points
from sdeid.sde.matrices import triangle_places
from sdeid.sde.structure import TIME, Structure

MAX_TERMS = 2000  # in the whole drift
FEW_VARIABLES = 3  # up to which every entry of G may depend on every variable
DECADES = 100  # the ratio of a positive state's ends, beyond which its logarithm is offered
TIME_DEGREE = 3  # of a power or a harmonic of the time, with the monomial that it multiplies


@dataclass(frozen=True)
class Sparse:
    """Monomials in the states and inputs, times sines and cosines of the angles or of the forcing's
    phases, or times powers of the time; and `terms`."""

    degree: int | None = None  # by default 5 in one variable, 4 in two, 3 up to six, and then 2
    noise_degree: int = 2  # of G; a noise Hamiltonian has one more
    harmonics: int = 3
    terms: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.degree is not None:
            require_count("model.degree", self.degree, least=0, most=9)
        require_count("model.noise_degree", self.noise_degree, least=0, most=6)
        require_count("model.harmonics", self.harmonics, most=12)

    def check(self, hamiltonian: bool) -> None:
        """Terms can make up a field or a Hamiltonian."""

    def words(self) -> list[str]:
        """Every name in the user's own terms."""
        return formulas.NAME.findall(" ".join(map(str, self.terms)))

    def drift(self, structure: Structure, box: Tensor) -> tuple[Terms, ...]:
        """H0 and any forces, U, or each unknown component of f."""
        count, rows = structure.dimension + len(structure.inputs), len(structure.unknown)
        usual = 6 - count if count <= 2 else 3 if count <= 6 else 2 if count <= 14 else 1
        degree = self.degree if self.degree is not None else usual
        if structure.hamiltonian or structure.gradient:
            higher = self.degree is None and (count > 2 or structure.gradient)
            energy = _terms(self._energy_terms(structure, box, degree + higher), structure, box)
            if not structure.forces:
                return (energy,)
            force = _terms(self._force_terms(structure, box, degree), structure, box)
            return (energy, *[force] * (rows // 2))
        if math.comb(count + degree, degree) * rows > MAX_TERMS:
            raise SdeidError(f"The drift would have over {MAX_TERMS} terms. Lower model.degree.")
        library = self._library(structure, box, degree)
        if self.degree is not None:
            return (_terms(library, structure, box),) * rows
        plain, functions = shifted(structure, box), []
        for j in structure.unknown:
            name, (low, high), own = structure.states[j], box[:, j].tolist(), []
            if degree < 3 and name in plain:  # each state can still hold itself in a well
                own += [formulas.text(plain[name] ** k) for k in (2, 3)]
            if 0 < DECADES * low < high and name in plain:  # or revert on a logarithmic scale
                own.append(f"{name}*log(abs({name}))")
            functions.append(_terms([*library, *own], structure, box))
        return tuple(functions)

    def noise(self, structure: Structure, box: Tensor) -> tuple[Terms, ...]:
        """H1, H2, ..., or each entry of G's lower triangle."""
        if structure.hamiltonian or not structure.noises:
            library = self._energy_terms(structure, box, self.noise_degree + 1)
            return (_terms(library, structure, box),) * structure.noises
        library = self._library(structure, box, self.noise_degree)
        states = [structure.states[j] for j in structure.unknown]
        added = self._added(structure, box)
        few = structure.dimension + len(structure.inputs) <= FEW_VARIABLES
        entries = []
        for j, k in triangle_places(len(states)):
            # With many variables, an entry depends on no noisy state but its own two.
            others = set() if few else set(states) - {states[j], states[k]}
            kept = [t for t in library if t in added or not others & _names(t)]
            entries.append(_terms(kept, structure, box))
        return tuple(entries)

    def _library(self, structure: Structure, box: Tensor, degree: int) -> list[str]:
        plain = shifted(structure, box)
        time = plain.pop(TIME) if structure.timed else None
        monomials = [
            (sum(powers), sympy.Mul(*(x**k for x, k in zip(plain.values(), powers, strict=True))))
            for powers in up_to_degree(len(plain), degree)
        ]
        terms = [formulas.text(monomial) for _, monomial in monomials]
        terms += _products(monomials, _angle_waves(structure, self.harmonics), degree)
        # In a Hamiltonian, what multiplies a force is one degree higher.
        reach = min(degree, TIME_DEGREE + (structure.hamiltonian or structure.gradient))
        terms += _products(monomials, time_waves(structure, self.harmonics), reach)
        if time is not None and structure.trend:
            powers = [(k, formulas.text(time**k)) for k in range(1, min(degree, TIME_DEGREE) + 1)]
            terms += _products(monomials, powers, reach)
        return terms + self._added(structure, box)

    def _energy_terms(self, structure: Structure, box: Tensor, degree: int) -> list[str]:
        """Only a Hamiltonian's gradient must be periodic, and only its gradient matters."""
        terms = [*structure.angles, *self._library(structure, box, degree)]
        untimed = "hamiltonians" in structure.autonomous and structure.timed
        return [
            term
            for term in terms
            if _names(term) & set(structure.states) and not (untimed and TIME in _names(term))
        ]

    def _force_terms(self, structure: Structure, box: Tensor, degree: int) -> list[str]:
        """A force that depends on neither a momentum nor the time is the Hamiltonian's."""
        needed = set(structure.states[: structure.dimension // 2])
        barred: set[str] = set()
        if structure.timed:
            (barred if "forces" in structure.autonomous else needed).add(TIME)
        terms = self._library(structure, box, degree)
        return [term for term in terms if _names(term) & needed and not _names(term) & barred]

    def _added(self, structure: Structure, box: Tensor) -> list[str]:
        names = formulas.names(structure)
        terms = [formulas.text(formulas.parse(term, names, "model.terms")) for term in self.terms]
        for term in terms:
            values = _terms([term], structure, box).sensitivity(
                volume_points(box, 64)[..., None], (0,), box.new_ones(1)
            )
            if not values.isfinite().all():
                raise SdeidError(f"{term} in model.terms is not finite over the data. Remove it.")
        return terms


def degrees(terms: Terms, structure: Structure) -> list[float]:
    """How intricate each term is: a monomial's degree, plus a wave's harmonic."""
    cycles = [(name, structure.period(name)) for name in structure.angles]
    cycles += [(TIME, period) for period in structure.forcing]
    return [_degree(term, terms.variables, tuple(cycles)) for term in terms.library]


@functools.lru_cache(maxsize=8192)
def _degree(term: str, variables: tuple[str, ...], cycles: tuple[tuple[str, float], ...]) -> float:
    total = 0.0
    for base, power in formulas.read(term, variables).as_powers_dict().items():
        if power.is_number and not base.is_number:
            wave = isinstance(base, sympy.sin | sympy.cos)
            total += abs(float(power)) * (_harmonic(base.args[0], cycles) if wave else 1)
    return min(total, 9)


def _harmonic(phase: sympy.Expr, cycles: tuple[tuple[str, float], ...]) -> int:
    slopes = ((phase.diff(formulas.symbol(name)), period) for name, period in cycles)
    turns = [abs(float(slope)) * period / math.tau for slope, period in slopes if slope.is_number]
    return min((round(k) for k in turns if k > 0.5 and math.isclose(k, round(k))), default=1)


def _names(term: str) -> set[str]:
    return set(formulas.NAME.findall(term))


def _terms(library: list[str], structure: Structure, box: Tensor) -> Terms:
    texts = tuple(dict.fromkeys(library))
    numbers = box.new_ones(1), box.new_zeros(len(texts)), box.new_zeros(0)
    return Terms(structure.dimension, box, *numbers, structure.variables, texts)


def shifted(structure: Structure, box: Tensor) -> dict[str, sympy.Expr]:
    """The variables that are not angles. One whose zero is far from the data is measured from a
    round number among them, since its own powers would all look alike."""
    plain = {}
    for name, (low, high) in zip(structure.variables, box.T.tolist(), strict=True):
        origin = round_centre(low, high) if max(low, -high) > high - low else 0
        if name not in structure.angles:
            plain[name] = formulas.symbol(name) - formulas.parse(origin, {}, name)
    return plain


def round_centre(low: float, high: float) -> float:
    """A number with few digits, near the middle of a range."""
    return round((low + high) / 2, -math.floor(math.log10((high - low) / 2)))


def _products(
    monomials: list[tuple[int, sympy.Expr]], factors: list[tuple[int, str]], degree: int
) -> list[str]:
    """Each factor alone, and times each monomial with which its order stays within the degree."""

    def bracketed(text: str, is_sum: bool) -> str:
        return f"({text})" if is_sum else text

    return [
        f"{bracketed(formulas.text(m), m.is_Add)}*{bracketed(factor, _is_shift(factor))}"
        if k
        else factor
        for k, m in monomials
        for order, factor in factors
        if not k or k + order <= degree
    ]


def _is_shift(factor: str) -> bool:
    return " " in factor and "(" not in factor


def _angle_waves(structure: Structure, harmonics: int) -> list[tuple[int, str]]:
    """Harmonics of each angle, and the first of each sum and difference, with their orders."""

    def phase(name: str, k: int) -> str:
        if name in structure.periods:
            return f"{2 * k}*pi*{name}/{structure.periods[name]:.12g}"
        return f"{k}*{name}" if k > 1 else name

    phases = [(k, phase(name, k)) for k in range(1, harmonics + 1) for name in structure.angles]
    for a, b in itertools.combinations(sorted(structure.angles), 2):
        phases += [(2, f"{phase(a, 1)} {sign} {phase(b, 1)}") for sign in "-+"]
    return _waves(phases)


def time_waves(structure: Structure, harmonics: int) -> list[tuple[int, str]]:
    sign = "-" if structure.epoch > 0 else "+"
    time = f"({TIME} {sign} {abs(structure.epoch):.15g})" if structure.epoch else TIME
    pairs = itertools.product(structure.forcing, range(1, harmonics + 1))
    return _waves([(k, f"{2 * k}*pi*{time}/{period:.12g}") for period, k in pairs])


def _waves(phases: list[tuple[int, str]]) -> list[tuple[int, str]]:
    return [(order, f"{wave}({phase})") for order, phase in phases for wave in ("sin", "cos")]
