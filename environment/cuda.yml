# Added to the build environment when a GPU is found or asked for.
channels: [conda-forge]
dependencies:
  - cuda-version=13.0
  - cuda-nvcc-impl
  - cuda-cudart-static
