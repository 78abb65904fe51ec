# The oldest Python that nanobind serves through the stable ABI.
name: dlop-manylinux-stable-abi
channels:
  - conda-forge
dependencies:
  - python 3.12.*
