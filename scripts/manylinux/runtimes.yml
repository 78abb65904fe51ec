# The oldest C and C++ runtimes that a manylinux_2_28 system may have. The wheels link against these.
name: dlop-manylinux-runtimes
channels:
  - conda-forge
dependencies:
  - libgcc-ng 7.3.*
  - libstdcxx-ng 7.3.*
  - sysroot_linux-64 2.28.*
