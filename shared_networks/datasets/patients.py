"""Which case names belong to one person."""

import re

# Each captures the person's part of a name. The first that matches decides.
_PERSON = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"((?:.*_)?sub-[^\W_]+)(?:_.*)?",  # BIDS
        r"(BraTS-[a-z]+-\d+)-\d+",
        r"((?:.*[\W_])?(?:patient|subject|subj|pat|pt)[\W_]?\d+)(?:[\W_].*)?",
        r"(.+?)(?:[\W_]+|(?<=\d))(?:frame|phase|ses|session|visit|timepoint|tp|run)[\W_]?\d+.*",
        r"(.*\d)[\W_]+(?:scan|study|series|exam)[\W_]?\d+.*",
        r"(.*\d)[\W_]+(?:ed|es|pre|post|baseline|follow[\W_]?up\d*|left|right|l|r)",
    )
)
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


def patient_of(case_name: str) -> str:
    """`patient001_frame01` gives `patient001`, and `sub-07_ses-2_T1w` gives `sub-07`. Other names are their own."""
    return next((found[1] for pattern in _PERSON if (found := pattern.fullmatch(case_name))), case_name)


def number_of(name: str) -> int | None:
    found = _LAST_NUMBER.search(name)
    return int(found[0]) if found else None


def person_of(patient: str, numbers_per_patient: int) -> str:
    """One key for consecutive numbers that are one person: with 2, `x_003` and `x_004`."""
    if numbers_per_patient == 1:
        return patient
    return _LAST_NUMBER.sub(lambda number: str(-(-int(number[0]) // numbers_per_patient)), patient)
