"""The CSV file of results."""

import csv
from pathlib import Path

from benchmarks.gpu.cases import Case
from benchmarks.gpu.scheduler import Row

KEY_COLUMNS = ["case", "nodes", "batch", "precision", "implementation"]
COLUMNS = [*KEY_COLUMNS, "ms", "GB", "kernels", "note", "device"]


class ResultFile:
    """The rows of `path`, by case and device. A file with other columns counts as empty."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.rows: dict[tuple[Case, str], Row] = {}
        reader = csv.DictReader(path.read_text("utf-8").splitlines() if path and path.exists() else [])
        for row in reader if reader.fieldnames == COLUMNS else []:
            case = Case(row["case"], int(row["nodes"]), int(row["batch"]), row["precision"], row["implementation"])
            self.rows[case, row["device"]] = row

    def save_row(self, case: Case, device: str, row: Row) -> None:
        """Replace the file atomically, so that an interruption loses no row."""
        self.rows[case, device] = dict(zip(KEY_COLUMNS, case, strict=True)) | row | {"device": device}
        if self.path is None:
            return
        temporary_path = self.path.with_suffix(".tmp")
        with temporary_path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(self.rows[key] for key in sorted(self.rows))
        temporary_path.replace(self.path)
