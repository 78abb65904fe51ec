# What scripts/wheel compiles with, and the Python of its first wheel.
name: dlop-manylinux-compiler
channels:
  - conda-forge
dependencies:
  - gxx_impl_linux-64 13.*
  - sysroot_linux-64 2.28.*
  - libgomp  # the newest, since the wheel's copy must serve PyTorch too
  - ccache
  - python 3.11.*
