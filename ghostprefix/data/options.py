"""How data is to be read."""

import codecs
from dataclasses import dataclass

from ..errors import InputError
from ..options import Options


@dataclass(frozen=True)
class DataOptions(Options):
    text_column: str | None = None
    encoding: str | None = None
    assistant_only: bool = False
    # A run of format 1 resumes on the sequences that it began with: without the columns, formats and checks, and
    # with the cuts, of that release.
    as_format_1: bool = False

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise InputError(f"--encoding {self.encoding!r} is not known. Excel's is often cp1252.") from None
