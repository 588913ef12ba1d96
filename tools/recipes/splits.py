"""The papers' splits, as their authors' pipelines list them."""

from collections.abc import Iterable

from shared_networks.recipe import Fold, Split


def _span(first: int, last: int) -> tuple[int, ...]:
    return tuple(range(first, last + 1))


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split()))


def _fold(everyone: Iterable[int], test: tuple[int, ...], validation: tuple[int, ...] = ()) -> Fold:
    return Fold(train=tuple(n for n in everyone if n not in test + validation), validation=validation, test=test)


SYNAPSE = Split(
    by="number",
    folds=(_fold(_span(1, 10) + _span(21, 40), test=_numbers("1 2 3 4 8 22 25 29 32 35 36 38")),),
)

ACDC = Split(
    by="number",
    count=8,  # given only the 80 training patients, 10 of them stand in for the test patients
    folds=(_fold(_span(1, 100), test=_numbers("2 3 8 9 12 14 17 24 42 48 49 53 55 64 67 79 81 88 92 95")),),
)

MSD_BRAIN = Split(
    by="number",
    folds=(
        _fold(
            _span(1, 484),
            test=_numbers(
                """11 12 18 20 21 28 29 32 34 36 41 47 49 53 56 57 69 71 89 90 92 95 103 105 106 107 109 118 145 147
                156 161 172 176 181 194 196 198 204 205 209 220 221 227 234 235 245 250 256 257 260 269 270 271 281
                282 287 289 291 292 310 314 323 327 330 333 337 346 350 352 361 382 397"""
            ),
            validation=_numbers(
                "58 59 76 77 99 113 114 124 139 151 152 157 190 240 242 295 305 325 331 362 389 425 432 450"
            ),
        ),
    ),
)

BRATS_2018 = Split(by="rank", folds=(_fold(_span(1, 285), test=_span(1, 57), validation=_span(58, 85)),))

LA = Split(
    by="rank",
    folds=tuple(
        _fold(_span(1, 100), test)
        for test in (_span(80, 82) + _span(84, 100), _span(1, 20), _span(21, 40), _span(41, 60), (*_span(61, 79), 83))
    ),
)

PANCREAS = Split(
    by="number",
    folds=tuple(_fold(_span(1, 82), test) for test in (_span(63, 82), _span(1, 20), _span(21, 41), _span(42, 62))),
)
