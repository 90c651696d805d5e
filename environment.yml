# The compiler and libraries for a machine without root. launch/setup installs these into .conda/ by itself, and
# takes LibTorch, CMake and the Python packages from pip (launch/requirements/).
name: upcast
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - gcc=13
  - gxx=13
  - openmpi
  - hdf5=*=nompi*
  - yaml-cpp
  - nlohmann_json
  - fmt
  - xxhash
  - pcre2
  - libhwy
  - gtest
  - gmock
  - ccache
  - patchelf
