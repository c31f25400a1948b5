"""What a run has to say in words, for the terminal and the page."""

from typing import Any, NamedTuple

from sdeid.optim.selector import Trial
from sdeid.report import answers
from sdeid.result.result import Result

SHOWN_STATES = 8
NEXT_HEADING = "Measure next (next_starts.csv)"


class Section(NamedTuple):
    heading: str
    lines: list[str]


def sections(result: Result | None, metrics: dict[str, Any]) -> list[Section]:
    found = []
    if result:
        verdict = result.assessment and result.assessment.verdict
        found = [*about_the_data(result), candidates(result)]
        if (result.estimate or result.reading) and "next_starts" not in metrics:
            found.append(Section(equation_heading(result), result.description))
        found += [
            stable_states(result),
            derived(result),
            Section("Verdict", [verdict.text] if verdict else []),
        ]
    starts = [
        "  ".join(f"{name} = {value:.6g}" for name, value in start.items())
        for start in metrics.get("next_starts", [])
    ]
    return [section for section in [*found, Section(NEXT_HEADING, starts)] if section.lines]


def finding(result: Result) -> list[str]:
    """What opens the page of a fit to measurements."""
    if not (reading := result.reading):
        return []
    lines = result.finding
    if result.run.get("tipping_time"):
        lines.append(answers.tipping(result))
    if reading.tracks and reading.observations:
        tracks = f"{reading.tracks:,} tracks" if reading.tracks > 1 else "one track"
        lines.append(f"This rests on {reading.observations + reading.tracks:,} rows in {tracks}.")
    return lines


def about_the_data(result: Result) -> list[Section]:
    notes = list(result.reading.notes) if result.reading else []
    return [Section("Data", notes), Section("Found in the data", result.parts)]


def equation_heading(result: Result) -> str:
    unit = result.structure.time_unit
    return f"Equation, with time in {unit}" if unit else "Equation"


def candidates(result: Result) -> Section:
    trials = result.estimate.trials if result.estimate else ()
    return Section("Candidates, and their gain in penalised log-likelihood", [*map(_trial, trials)])


def stable_states(result: Result) -> Section:
    states = result.assessment.stable_states if result.assessment else ()
    lines = [answers.stable_state(state) for state in states[:SHOWN_STATES]]
    if len(states) > SHOWN_STATES:
        lines.append(f"and {len(states) - SHOWN_STATES} more")
    return Section(answers.heading("Stable states", result), lines)


def derived(result: Result) -> Section:
    return Section(answers.heading("Derived quantities", result), list(answers.sentences(result)))


def print_sections(shown: list[Section]) -> None:
    for heading, lines in shown:
        print(f"\n{heading}", *lines, sep="\n  ")


def _trial(trial: Trial) -> str:
    gain = "given up" if trial.gain is None else f"{trial.gain:+.1f}"
    return f"{trial.name}: {gain}, {'taken' if trial.accepted else 'not taken'}"
