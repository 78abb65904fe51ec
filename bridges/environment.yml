# What only the bridges need. scripts/env installs it under build/bridges, but not for the demo.
name: dlop-bridges
channels:
  - conda-forge
dependencies:
  - onnxruntime-cpp 1.24.* *_cpu  # the oldest release that the bridge serves
