from setuptools import find_namespace_packages, find_packages, setup

CONFIG_FOLDERS = find_namespace_packages("configs", exclude=["*__pycache__"])

setup(
    name="dape",
    version="0.5.0",
    description="DAPE detectors and few-shot object detection on Detectron2",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["dape_d2*", "fewshot*"]),
        "dape_tools",
        "dape_d2.configs",
        *(f"dape_d2.configs.{folder}" for folder in CONFIG_FOLDERS),
    ],
    package_dir={"dape_tools": "tools", "dape_d2.configs": "configs"},
    package_data={"": ["*.yaml", "*.csv"], "fewshot.heads": ["*/*"]},
    install_requires=[
        "filelock",
        "fvcore",
        "hotcoco>=1.3",
        "huggingface_hub",
        "matplotlib>=3.7",
        "numba>=0.60",
        "numpy",
        "opencv-python-headless",
        "pillow",
        "pycocotools>=2.0.11",
        "pyyaml",
        "rich",
        "safetensors",
        "scipy",
        "submitit>=1.5",
        "tensorboard",
        "timm>=1.0.15",
        "torch>=2.7",
        "torchvision",
        "typer",
    ],
    extras_require={
        # PyPI has no official Detectron2; environment.yml takes it from conda-forge instead.
        "detectron2": ["detectron2 @ git+https://github.com/facebookresearch/detectron2.git"],
        "bench": ["transformers>=5"],
        "export": ["onnxruntime", "onnxscript"],
        "dev": [
            "hypothesis",
            "mypy",
            "pytest",
            "ruff",
            "types-PyYAML",
            "triton; sys_platform == 'linux'",
        ],
    },
    entry_points={"console_scripts": ["dape = dape_tools.cli:main"]},
)
