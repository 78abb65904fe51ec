# The newest compilers, and a Python for the newest frameworks, which pyproject.toml has in the group of this name.
name: dlop-newest
channels:
  - conda-forge
dependencies:
  - python 3.14.* *_cp314
  - gxx
  - clangxx
  - sysroot_linux-64 2.34.*  # the newest whose programs load wherever dlop does
