"""One colour for each structure, the same in overlays, 3D Slicer and DICOM-SEG."""

import colorsys
from collections.abc import Mapping

Colour = tuple[int, int, int]

_GOLDEN_TURN = 0.381966  # keeps any run of hues far apart
_SATURATIONS_AND_VALUES = ((0.85, 0.95), (0.85, 0.70), (0.50, 1.00))


def colour_of(index: int) -> Colour:
    """Red, green and blue (0 to 255) of the index-th structure, counted from 0. None is grey or dark."""
    saturation, value = _SATURATIONS_AND_VALUES[index % len(_SATURATIONS_AND_VALUES)]
    red, green, blue = colorsys.hsv_to_rgb(index * _GOLDEN_TURN % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def coloured(names: Mapping[int, str]) -> list[tuple[int, str, Colour]]:
    """Label value, name and colour of each structure, in the order of `names`. Background has none."""
    structures = [(int(value), name) for value, name in names.items() if value != 0]
    return [(value, name, colour_of(index)) for index, (value, name) in enumerate(structures)]
