# Everything with compiled parts that must match PyTorch comes from conda-forge.
# The project and its remaining dependencies (setup.py) are installed on top with pip.
name: dape
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch>=2.7
  - torchvision
  - pip
  - pip:
      - -e .[bench,dev,export]
