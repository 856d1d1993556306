# conda-forge gives Python, and PyPI all else. `dape install-detectron2` completes the environment.
name: dape
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - -e .[bench,dev,export]
