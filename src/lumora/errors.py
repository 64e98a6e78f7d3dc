"""The errors that Lumora raises for problems that a user can fix."""


class LumoraError(Exception):
    """A problem with the input or the machine. The message names the cause and the remedy."""


class ShapeError(LumoraError, ValueError):
    """Shapes, axes or sizes that do not fit an operation."""


class DTypeError(LumoraError, TypeError):
    """A data type, or a kind of value, that an operation does not take."""


class DataSizeError(ShapeError):
    """A size that depends on the data is out of range, or does not fit another size."""


class BoundsError(LumoraError, IndexError):
    """An index outside its axis."""
