# The compiler and libraries of every build. After a change, run scripts/lock-environments.
channels: [conda-forge]
dependencies:
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cmake
  - ninja
  - ccache
  - pkg-config
  - libboost-headers
  - libcurl
  - openssl
  - xxhash
  - nlohmann_json
  - cli11
  - spdlog=1.17
  - fmt=12.1
  - pcre2
  - libutf8proc
  - libhwy
  - libjpeg-turbo
  - libpng
  - libwebp
  - giflib
  - libedit
  - cmark-gfm
  # For fetching XGrammar.
  - python=3.12
  - pip
  - gtest
  - gmock
