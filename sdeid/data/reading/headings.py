"""What headings mean, and the names that formulas use for them."""

import functools
import re
import unicodedata

_UNITS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msec|millis|milliseconds?",
    "µs": "us|μs|usec|micros|microseconds?",
    "ns": "ns|nanoseconds?",
    "ps": "ps",
    "fs": "fs",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?",
    "days": "d|days?",
    "weeks": "weeks?",
    "months": "months?",
    "years": "yrs?|years?",
}
_UNIT = "|".join(_UNITS.values())
_TIME = "t|time|times|timestamp|time stamp|datetime|date|position t|zeit|temps|tiempo|tempo|datum"
_TIME += "|(?:yy)?yymm(?:dd)?(?:hh)?(?:mm)?(?:ss)?|hhmm(?:ss)?"
_TRACK = "track|traj|trajectory|particle|path|trial|run|replicate|rep|realization|realisation"
_TRACK += "|series|cell|subject|animal|individual|object|episode|movie|bead|walker"
_NUMBERED = "( ?(id|no|nr|n|num|number|index|idx|local identifier))?"

# Patterns for `words`.
TIME = rf"(elapsed |unix |epoch )?({_TIME})( in)?( ({_UNIT}|utc|(hh )?mm( ss)?))?"
TIME_UNIT = rf"(?=.{{3}})(?!min$)({_UNIT})"  # a time only if its values agree
CHANNEL_TIME = rf"(.+ )?({_TIME}) ?\d*( .+)?"
COUNTER = rf"(frame|step|time ?step|slice|iteration|iter|tick)s?{_NUMBERED}"
UNNAMED = "Unnamed: 0"  # what pandas calls a first column with an empty heading
INDEX = r"unnamed( \d+)+|index|level \d"
TRACK = rf"({_TRACK}){_NUMBERED}|id"
ONE_TRACK = rf"({_TRACK}) ?\d+"
REPLICATE = r"([^\W\d]{3,})(?: ?\d+| [a-t])"  # "Flask A", but neither "x1" nor "Position X"
ROLE = f"{TIME}|{COUNTER}|{TRACK}"
ERROR = "err|error|sd|std|stdev|sem|sigma|uncertainty"
LONGITUDE = r"(location |gps |decimal ?)?(lon|long|lng|longitude)"
LATITUDE = r"(location |gps |decimal ?)?(lat|latitude)"
POSITION = r"(position |pos |centroid )?[xyz]"
# Each kind of export: the headings of its states, and then those by which it is known.
EXPORTS = [
    (POSITION, COUNTER, "mass|size|ecc|signal|ep|quality|radius|visibility|area|position x"),
    (r"(.+ )?[xyz]", r"(.+ )?y", r"(.+ )?(likelihood|confidence)|instance score"),  # poses
    (f"{LONGITUDE}|{LATITUDE}", LONGITUDE, LATITUDE),
    *[
        (rf"(\w+ )?(?<!adj ){last}( .+)?", r"(.+ )?open( .+)?", r"(.+ )?high( .+)?")
        for last in ("close", "(last|price)")
    ],
]


@functools.lru_cache(1000)
def words(heading: str) -> str:
    """A heading in lower case, without punctuation or a unit in brackets."""
    bare = re.sub(r"(?<=.)[(\[].*[)\]]", "", heading)
    return " ".join(re.findall(r"[^\W_]+", bare.casefold()))


def means(heading: str, pattern: str) -> bool:
    return bool(heading and re.fullmatch(pattern, words(heading)))


def is_error_of(heading: str, stems: str) -> bool:
    """Whether a heading is like x_sd, where `stems` is a pattern for the words of x."""
    return means(heading, f"({stems}) ({ERROR})|({ERROR}) ({stems})")


def are_replicates(names: list[str]) -> bool:
    """Whether three or more headings are all one word, and a number or a letter."""
    stems = {match and match[1] for match in (re.fullmatch(REPLICATE, words(n)) for n in names)}
    return len(names) > 2 and len(stems) == 1 and None not in stems


def is_unit(cell: str) -> bool:
    return bool(re.fullmatch(rf"|-|[(\[].*[)\]]|{_UNIT}|[µμunmck]?[mVAN](/s)?|px|rad|°?C|K", cell))


def time_unit(heading: str) -> str:
    last = "".join(re.findall(r"[^\W_]+", heading.casefold())[-1:])
    return next((unit for unit, pattern in _UNITS.items() if re.fullmatch(pattern, last)), "")


def as_written(heading: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking the heading for a formula."""
    return re.sub(r"^'(?=[-=+@\t\r])", "", heading)


def formula_names(headings: list[str], states: int) -> list[str]:
    """Distinct names for the states' headings, and then for the inputs'."""
    inputs = len(headings) - states
    defaults = list("xyz"[:states]) if states <= 3 else [f"x{k + 1}" for k in range(states)]
    defaults += ["u"] if inputs == 1 else [f"u{k + 1}" for k in range(inputs)]
    names: list[str] = []
    for heading, default in zip(headings, defaults, strict=True):
        stem = name = _identifier(heading) or default
        copies = 1
        while name in names or name == "pi":
            copies += 1
            name = f"{stem}_{copies}" if stem != "pi" else "pi" + "_" * (copies - 1)
        names.append(name)
    return names


def _identifier(heading: str) -> str:
    # Python's parser normalises names, so that a micro sign comes back as a mu.
    bare = re.sub(r"(?<=\w)\s*[(\[].*[)\]]\s*$", "", unicodedata.normalize("NFKC", heading))
    if re.fullmatch(r"[^\W\d]\w*", bare) and bare.isidentifier():
        return bare
    kept = "".join(c if c.isalnum() and f"_{c}".isidentifier() else " " for c in bare)
    name = unicodedata.normalize("NFKC", "_".join(kept.split()))[:40]
    if name.isidentifier():
        return name
    return f"x{name}" if any(map(str.isalpha, name)) else ""
