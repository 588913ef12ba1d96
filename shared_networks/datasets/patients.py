"""Which case names belong to one person."""

import re

_SUBJECT = re.compile(r"(?<![a-z0-9])sub-[a-z0-9]+(?=_(?:[a-z]+-|[a-z0-9]+$)|/|$)", re.IGNORECASE)
_REPEAT = re.compile(
    r"(?<=\d)[-_. ]+(?:ed|es|pre|post|baseline|follow-?up|left|right)$"
    r"|[-_. ]+(?:frame|phase|ses|session|visit|timepoint|tp|run)[-_]?\d+.*$"
    r"|(?<=\d)[-_. ]+(?:scan|study|series|exam)[-_]?\d+.*$",
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


def patient_of(case_name: str) -> str:
    """`patient001_frame01` gives `patient001`, and `sub-07_ses-2_T1w` gives `sub-07`. Other names are their own."""
    if subject := _SUBJECT.search(case_name):
        return case_name[: subject.end()]
    return _REPEAT.sub("", case_name) or case_name


def number_of(patient: str) -> int | None:
    found = _LAST_NUMBER.search(patient)
    return int(found[0]) if found else None


def person_of(patient: str, numbers_per_patient: int) -> str:
    """One key for consecutive numbers that are one person: with 2, `x_003` and `x_004`."""
    if numbers_per_patient == 1:
        return patient
    return _LAST_NUMBER.sub(lambda number: str(-(-int(number[0]) // numbers_per_patient)), patient)
