# The Python and the compiler of Ubuntu 24.04. pyproject.toml has the packages, in the group of this name.
name: dlop-gpu-machine
channels:
  - conda-forge
dependencies:
  - python 3.12.*
  - gxx 13.*
  - sysroot_linux-64 2.28.*  # the oldest glibc that dlop claims
