"""Create a conda environment from environment.yml without conda.

Usage: create_env.py ENVIRONMENT_YML PREFIX STAMP. `env.sh` provides py-rattler and PyYAML.
"""

import asyncio
import fcntl
import subprocess
import sys
from pathlib import Path

import yaml
from rattler import VirtualPackage, install, solve

# Pinned for pip, which would otherwise be free to swap in PyPI builds that Detectron2 cannot load.
BINARY_STACK = ("torch", "torchvision")


async def install_conda_packages(channels: list[str], specs: list[str], prefix: Path) -> None:
    records = await solve(channels, specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())


def install_pip_packages(requirements: list[str], prefix: Path, project: Path) -> None:
    pip = [str(prefix / "bin" / "python"), "-m", "pip"]
    installed = subprocess.check_output([*pip, "list", "--format=freeze"], text=True).split()
    pins = [line for line in installed if line.split("==")[0] in BINARY_STACK]
    arguments = [word for requirement in requirements for word in requirement.split()]
    subprocess.check_call([*pip, "install", "--quiet", *pins, *arguments], cwd=project)


def create(environment_file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(environment_file.read_text())
    entries = environment["dependencies"]
    specs = [entry for entry in entries if isinstance(entry, str)]
    requirements = [line for entry in entries if isinstance(entry, dict) for line in entry["pip"]]
    asyncio.run(install_conda_packages(environment["channels"], specs, prefix))
    install_pip_packages(requirements, prefix, environment_file.parent)
    # conda's pure packages come without bytecode. -E has it written whatever the user's settings.
    warm_up = [str(prefix / "bin" / "python"), "-E", "-s", "-W", "ignore", "-c", "import fewshot"]
    subprocess.check_call(warm_up)


def main(environment_file: Path, prefix: Path, stamp: str) -> None:
    """An empty stamp file claims the folder; it is filled last, so an interrupted set-up reruns."""
    stamp_file = prefix / ".dape-stamp"
    prefix.mkdir(parents=True, exist_ok=True)
    # Installing would remove whatever packages someone else's environment has beyond ours.
    if any(prefix.iterdir()) and not stamp_file.exists():
        sys.exit(f"Error: {prefix} is in use by something else. Set $DAPE_ENV to a new folder.")
    with stamp_file.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if stamp_file.read_text() != stamp:
            file.truncate(0)
            create(environment_file, prefix)
            file.write(stamp)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), sys.argv[3])
