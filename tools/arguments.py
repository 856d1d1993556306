"""Parsing of SPLIT, SHOTS, --seeds and other arguments."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

MAX_SEEDS = 10_000
BenchmarkName = Annotated[
    str, Argument(help="voc, voc07, voc07-dev, coco14, coco17, demo, or a YAML file.")
]
ModelFolder = Annotated[Path, Argument(help="A saved model folder.")]
OwnMethod = Annotated[
    str | None,
    Option("--method", help="The path or import name of the module that defines the architecture."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Tiles = Annotated[bool, Option(help="Also search very large images tile by tile.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY VALUE]...", help="Config overrides.")
]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. By default a GPU, if any.")]
Classes = Annotated[
    list[str] | None, Option("--classes", help="Only these: a,b. Repeat it for names with commas.")
]


def on_device(device: str | None, overrides: list[str] | None = None) -> list[str]:
    """The overrides, with that of --device."""
    return [*(overrides or []), *(["MODEL.DEVICE", device] if device else [])]


def parse_splits(text: str) -> list[int]:
    if not re.fullmatch(r"split\d+(,\d+)*", text):
        raise BadParameter(f"SPLIT is {text!r}; write split1 or split1,2,3.")
    return _numbers(text)


def parse_shots(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*shot", text):
        raise BadParameter(f"SHOTS is {text!r}; write 10shot or 1,2,3,5,10shot.")
    return _numbers(text)


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, -1)
        if not 0 <= last - first < MAX_SEEDS:
            raise BadParameter(f"--seeds is {text!r}; write 0-9 or 0,3,5 (at most {MAX_SEEDS}).")
        seeds += range(first, last + 1)
    return list(dict.fromkeys(seeds))


def parse_options(texts: list[str]) -> dict[str, str]:
    """Long options without their dashes. A flag's value is empty."""
    if bad := [text for text in texts if not re.fullmatch(r"[a-z][a-z-]*(=.+)?", text)]:
        raise BadParameter(f"--sbatch is {bad[0]!r}; write NAME=VALUE, as in partition=gpu.")
    return {name: value for name, _, value in (text.partition("=") for text in texts)}


def parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise BadParameter(f"--size is {text!r}; write height x width, as in 800x1333.")
    return int(match[1]), int(match[2])


def parse_sweep(words: list[str]) -> tuple[list[int], list[int], list[str]]:
    """`[SPLIT] [SHOTS] [KEY VALUE...]` -> splits, shots and overrides. Config keys are capitals."""
    count = next((i for i, word in enumerate(words) if word[:1].isupper()), len(words))
    rest = words[:count]
    split = rest.pop(0) if rest and not rest[0].endswith("shot") else "split1"
    splits, shots = parse_splits(split), parse_shots(rest.pop(0) if rest else "10shot")
    if rest:
        raise BadParameter(f"{rest[0]!r} is neither SPLIT, SHOTS nor a config KEY.")
    return splits, shots, words[count:]


def _numbers(text: str) -> list[int]:
    return list(dict.fromkeys(int(number) for number in re.findall(r"\d+", text)))


def check_picture(path: Path | None) -> Path | None:
    if path is None:
        return None
    if path.suffix not in (".png", ".svg", ".pdf"):
        raise BadParameter(f"{path} must end in .png, .svg or .pdf.")
    if path.exists():
        raise BadParameter(f"{path} exists. Remove it or choose another name.")
    return path
