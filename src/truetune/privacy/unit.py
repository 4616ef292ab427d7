"""The unit of privacy: what is added or removed in the guarantee."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unit:
    one_record: str  # in words, such as "one row of a table"
    sample_by: str | None = None  # how a text file is cut into records
    user_column: str | None = None
    max_records_per_user: int | None = None

    @property
    def kind(self) -> str:
        return "record" if self.user_column is None else "user"

    @property
    def name(self) -> str:
        """What ledgers store, to tell whether two runs' epsilons can be composed."""
        if self.user_column is not None:
            return f'user of the column "{self.user_column.strip().lower()}"'
        return f"record (a {self.sample_by})" if self.sample_by else "record"

    @property
    def in_words(self) -> str:
        if self.user_column is None:
            return self.one_record
        return f'one person, with all the records that share their "{self.user_column}"'


def is_same_unit(first: str, second: str) -> bool:
    """Compares `Unit.name`s. A plain "record" does not say how a text file was cut."""
    shorter, longer = sorted((first, second), key=len)
    return first == second or (shorter == "record" and longer.startswith("record"))
