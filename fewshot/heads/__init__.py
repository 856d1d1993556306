"""The trained base models that come with the package. Each folder has a card, `README.md`."""

from pathlib import Path

FOLDER = Path(__file__).parent
GENERAL_HEAD = FOLDER / "general"


def shipped_head(benchmark: str, split: int) -> Path | None:
    folder = FOLDER / f"{benchmark}_split{split}"
    return folder if folder.is_dir() else None
