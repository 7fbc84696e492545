# The toolchain and the Python of `make conda`. On conda-forge, its own pinnings replace this file.
python: ["3.12"]
cxx_compiler: [gxx]
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
