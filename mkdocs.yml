# The manual and the API reference. Build them with `make docs`.
site_name: mpijax
site_description: Fast, differentiable MPI collectives inside jax.jit
site_dir: build/site
use_directory_urls: false  # Links then also work when the site is opened from disk.

nav:
  - Concepts: index.md
  - Tutorial: tutorial.md
  - Writing programs:
      - operations.md
      - derivatives.md
      - statistics.md
      - error-bars.md
      - smc.md
      - mbar.md
      - solvers.md
      - least-squares.md
      - sharding.md
      - integrations.md
  - Running jobs:
      - running.md
      - slurm.md
      - platforms.md
      - gpu.md
      - failures.md
      - settings.md
      - performance.md
  - api.md
  - architecture.md

# A strict build fails on any of these warnings.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme would otherwise load its fonts from another host.
  features: [content.code.copy, navigation.sections, search.highlight, toc.follow]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Read the source only, because importing mpijax starts MPI.
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_"]
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
