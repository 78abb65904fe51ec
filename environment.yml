# Native libraries. scripts/env or a wheel's build installs them under build/native; any conda tool can too.
name: dlop
channels:
  - conda-forge
dependencies:
  - dlpack >=1.2,<2
  - fmt >=11
  - onednn >=3.11,<4 omp*
  - liblief 0.17.*  # the build adapts oneDNN's file to an older libstdc++ with it
  - gtest >=1.14
  - ccache
  - libcxx-devel 17.*  # a test builds a plugin on libc++, in a release that GCC 12 can compile
