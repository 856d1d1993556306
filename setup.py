from setuptools import find_namespace_packages, find_packages, setup

CONFIG_FOLDERS = find_namespace_packages("configs", exclude=["*__pycache__"])
# `dape install-detectron2` brings only its own files. Its model zoo imports pkg_resources.
DETECTRON2_NEEDS = [
    *("cloudpickle", "fvcore", "hydra-core", "iopath<0.1.10", "omegaconf", "setuptools<82"),
    *("tabulate", "termcolor", "tqdm", "yacs"),
]

setup(
    name="dape",
    version="0.6.0",
    description="DAPE detectors and few-shot object detection on Detectron2",
    license="Apache-2.0",
    python_requires=">=3.14",
    packages=[
        *find_packages(include=["dape_d2*", "fewshot*"]),
        "dape_tools",
        "dape_d2.configs",
        *(f"dape_d2.configs.{folder}" for folder in CONFIG_FOLDERS),
    ],
    package_dir={"dape_tools": "tools", "dape_d2.configs": "configs"},
    package_data={"": ["*.yaml", "*.csv", "*.html"], "fewshot.heads": ["*/*"]},
    install_requires=[
        "av>=19",
        "filelock>=4.7",
        "hotcoco>=1.3",
        "huggingface_hub>=2.9",
        "jinja2>=3.1",
        "matplotlib>=3.10",
        # ops/simd.py uses its internals.
        "numba>=0.68,<0.69",
        "numpy>=2.5",
        "opencv-python-headless>=5.1",
        "pillow>=13.1",
        "pillow-heif>=1.10",
        "py-rattler>=0.30",
        "pycocotools>=2.0.11",
        "pyyaml>=6",
        "rich>=15",
        "safetensors>=0.8",
        "scipy>=1.17",
        "submitit>=1.5",
        "tensorboard>=2.22",
        "timm>=1.1",
        # 2.16 has no torch.jit.script, which fvcore and Detectron2 call on import.
        "torch>=2.15,<2.16",
        "torchvision>=0.29",
        "typer>=0.37",
        *DETECTRON2_NEEDS,
    ],
    extras_require={
        # A full build, for those who have a compiler. PyPI has no official Detectron2.
        "detectron2": ["detectron2 @ git+https://github.com/facebookresearch/detectron2.git"],
        "bench": ["transformers>=5"],
        "export": ["onnx>=1.24", "onnxruntime>=1.32"],
        "masks": ["transformers>=5"],
        "dev": ["hypothesis", "mypy", "pytest", "pytest-xdist", "ruff", "types-PyYAML"],
    },
    entry_points={"console_scripts": ["dape = dape_tools.cli:main"]},
)
