"""The file that travels with a trained model, and says what it was made from in hashes alone."""

from dataclasses import dataclass
from pathlib import Path

from tersely.storage.files import read_record, write_record

PROVENANCE = "tersely.json"


@dataclass(frozen=True)
class Provenance:
    """The hash of the weights that training started from, and those of all that the model was trained on."""

    base: str | None = None
    trained_on: frozenset[str] = frozenset()

    @classmethod
    def read(cls, folder: Path) -> "Provenance":
        """Read a model's. One that no run of this release made has an empty one."""
        if not (folder / PROVENANCE).is_file():
            return cls()
        record = read_record(folder / PROVENANCE)
        return cls(record["base"], frozenset(record["trained_on"]))

    def after(self, earlier: "Provenance") -> "Provenance":
        """Add what the model had been trained on before."""
        return Provenance(self.base, self.trained_on | earlier.trained_on)

    def write(self, folder: Path) -> None:
        write_record(folder / PROVENANCE, {"base": self.base, "trained_on": sorted(self.trained_on)})
