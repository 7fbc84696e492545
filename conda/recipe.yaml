# A recipe for rattler-build, which `make conda` builds and tests. conda-forge's own copy would take
# its source from the sdist on PyPI, and would have to name the licence.
context:
  version: ${{ load_from_file("../pyproject.toml").project.version }}

package:
  name: mpijax
  version: ${{ version }}

source:
  path: ..

build:
  script: ${{ PYTHON }} -m pip install --no-deps --no-build-isolation .
  python:
    entry_points:
      - mpijax-run = mpijax_run:main

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake
    - ninja
  host:
    - python
    - pip
    - scikit-build-core >=0.11
    - nanobind >=2.9
    # The FFI headers come from the oldest supported jaxlib, as in pyproject.toml.
    - jaxlib ==0.10.2 cpu*
  # mpijax is not linked against MPI, so one package works with whichever library mpi4py brings.
  run:
    - python
    - jax >=0.10.2
    - mpi4py >=4.1
    - numpy >=2
    - psutil
    - scipy
    - threadpoolctl >=3

tests:
  - requirements:
      run:
        - mpich
        - pip
    files:
      source:
        - examples/sharded.py
        - examples/vmc_ising.py
    script:
      - pip check
      - timeout 300 mpiexec -n 2 python -m mpijax
      - timeout 300 mpiexec -n 2 python examples/vmc_ising.py --steps 5
      - timeout 300 mpiexec -n 2 mpijax-run examples/sharded.py

about:
  summary: Fast, differentiable MPI collectives inside jax.jit
