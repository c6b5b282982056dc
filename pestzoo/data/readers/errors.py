"""Exception classes by which the readers distinguish the causes of a failure."""

from pestzoo._utils.errors import PestzooError


class MissingLabelsError(PestzooError):
    """A directory or a table provides no labels for its images."""


class AmbiguousLabelColumnError(PestzooError):
    """A table has a label heading, but more than one column could hold the labels."""


class TextDecodingError(PestzooError):
    """A text file is not valid in the encoding that it was decoded with."""


class UnusedLabelFileError(PestzooError):
    """A file labels the images, and its labels would be ignored."""
