"""The options that resolve what the data alone leaves ambiguous."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import format_option

COLUMN_ROLES = ("file", "label", "split", "group", "directory")


@dataclass(frozen=True)
class ReaderOptions:
    """The validated options of `read_layout`.

    Attributes:
        columns: A table's heading for any of `COLUMN_ROLES`. An empty heading disables the
            detection of that role.
        class_depth: The number of directory levels that form a class name, or None to infer it.
        encoding: The encoding of label files that are not UTF-8, UTF-16 or UTF-32.
        class_names: A model's class names, or an empty collection.
        allows_unknown_classes: Keep a held-out split's only directory as a class, even if it has
            a placeholder name.
    """

    columns: Mapping[str, str]
    class_depth: int | None
    encoding: str | None
    class_names: Collection[str]
    allows_unknown_classes: bool = False

    def __post_init__(self) -> None:
        if unknown_roles := sorted(self.columns.keys() - set(COLUMN_ROLES)):
            raise PestzooError(
                f"{format_option('columns')} takes {', '.join(COLUMN_ROLES)}, not "
                f"{unknown_roles[0]!r}."
            )
        depth = self.class_depth
        if depth is not None and not (isinstance(depth, int) and depth >= 1):
            raise PestzooError(f"class_depth must be an integer of at least 1, got {depth!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, TypeError, ValueError) as error:
            raise PestzooError(
                f"There is no encoding {self.encoding!r}. Set {format_option('encoding')} to a "
                "name such as cp1252 or gbk."
            ) from error


def format_columns_option(*roles: str) -> str:
    """Return the `columns` option for a message, with the placeholder NAME for each of `roles`."""
    return format_option("columns", dict.fromkeys(roles, "NAME"))
