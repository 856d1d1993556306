"""`dape install-detectron2`: Detectron2's Python files, for any Python and without a compiler."""

import asyncio
import compileall
import importlib.util
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

# conda-forge has no build for our Python and PyTorch, but its Python files suit every one.
PACKAGE = "linux-64/detectron2-0.6-cpu_py312hb2e3543_17.conda"
SHA256 = "dd36f23f76022c9167b60bd8660d040a84f27f6782fdfb24359fad468b661583"
INFO = "detectron2-0.6.dist-info"
METADATA = "Metadata-Version: 2.1\nName: detectron2\nVersion: 0.6\nLicense: Apache-2.0\n"
BUILD = "pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git"
STAND_IN = f'''"""Stands in for Detectron2's compiled part. `dape install-detectron2` wrote it."""


def __getattr__(name):
    raise AttributeError(
        f"detectron2._C.{{name}} is compiled code, which this Detectron2 lacks. It serves rotated "
        "boxes, deformable convolutions and COCOeval_opt. With a C++ compiler, build it by:\\n"
        "  {BUILD}"
    )
'''


def install_detectron2() -> None:
    """Add Detectron2 to this environment. One that is there already is left alone."""
    if found := importlib.util.find_spec("detectron2"):
        print(f"Detectron2 is installed already: {found.origin}", file=sys.stderr)
        return
    site = Path(sysconfig.get_path("purelib"))
    try:
        with tempfile.TemporaryDirectory(prefix=".dape-", dir=site) as folder:
            _download(Path(folder))
            install_from(Path(folder), site)
    except OSError as error:
        sys.exit(f"Error: cannot install Detectron2 in {site}: {error}")
    print(f"Installed Detectron2 in {site}", file=sys.stderr)


def install_from(package: Path, site: Path) -> None:
    """Move the Python files of an unpacked conda package to `site`, where pip can remove them."""
    (source,) = package.glob("lib/python3.*/site-packages")
    code, info = source / "detectron2", site / INFO
    for compiled in [*code.glob("_C.*"), *code.rglob("*.pyc")]:
        compiled.unlink()
    (code / "_C.py").write_text(STAND_IN)
    shutil.copytree(source / INFO / "licenses", info / "licenses", dirs_exist_ok=True)
    (info / "METADATA").write_text(METADATA)
    (info / "RECORD").touch()
    files = [
        f.relative_to(top.parent) for top in (code, info) for f in top.rglob("*") if f.is_file()
    ]
    (info / "RECORD").write_text("".join(f"{file.as_posix()},,\n" for file in sorted(files)))
    # Last and in one step, so that an interrupted install is none.
    compileall.compile_dir(code.rename(site / code.name), quiet=2)


def _download(folder: Path) -> None:
    from rattler import Channel, Client
    from rattler.package_streaming import download_and_extract

    url = Channel("conda-forge").base_url + PACKAGE
    asyncio.run(download_and_extract(Client(), url, folder, bytes.fromhex(SHA256)))
