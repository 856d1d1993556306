"""Create a conda environment from environment.yml without conda.

Usage: create_env.py ENVIRONMENT_YML PREFIX STAMP. `env.sh` provides py-rattler, PyYAML and uv.
"""

import asyncio
import fcntl
import subprocess
import sys
from pathlib import Path

import yaml
from rattler import VirtualPackage, install, solve

UV = Path(sys.executable).with_name("uv")


async def install_conda_packages(channels: list[str], specs: list[str], prefix: Path) -> None:
    records = await solve(channels, specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())


def create(environment_file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(environment_file.read_text())
    entries = environment["dependencies"]
    specs = [entry for entry in entries if isinstance(entry, str)]
    requirements = [line for entry in entries if isinstance(entry, dict) for line in entry["pip"]]
    asyncio.run(install_conda_packages(environment["channels"], specs, prefix))
    pip: list[str | Path] = [UV, "pip", "install", "--quiet", "--compile-bytecode", "--python"]
    pip += [prefix / "bin" / "python", *" ".join(requirements).split()]
    subprocess.check_call(pip, cwd=environment_file.parent)
    subprocess.check_call([prefix / "bin" / "dape", "install-detectron2"])
    # An editable install gets no bytecode, and the user's settings may keep Python from writing it.
    compiler = [
        str(prefix / "bin" / "python"),
        "-m",
        "compileall",
        "-qq",
        "dape_d2",
        "fewshot",
        "tools",
    ]
    subprocess.call(compiler, cwd=environment_file.parent)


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
