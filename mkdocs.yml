# `make docs` builds this into site/. The hooks make the paths in `nav` start at the repository.
site_name: jaxharvest
strict: true
use_directory_urls: false # So that the pages also open from the disk.
hooks: [docs/mkdocs_hooks.py]
watch: [jaxharvest, README.md, CHANGELOG.md]

nav:
  - Overview: README.md
  - Reading and replacing values:
      - docs/harvesting.md
      - docs/tapping.md
      - docs/frameworks.md
      - docs/pytorch.md
      - docs/views.md
      - docs/transformations.md
  - Experiments:
      - docs/sweeps.md
      - docs/edges.md
      - docs/pictures.md
      - docs/cut.md
      - docs/stores.md
      - docs/statistics.md
      - docs/nans.md
  - State and handlers:
      - docs/state.md
      - docs/handlers.md
  - Inverses and densities:
      - docs/inversion.md
      - docs/solvers.md
      - docs/libraries.md
      - docs/densities.md
      - docs/reversible.md
  - Reference:
      - docs/api.md
      - docs/sharp-edges.md
      - docs/store-format.md
      - docs/performance.md
      - docs/coming-from-transformerlens.md
      - docs/coming-from-oryx.md
      - CHANGELOG.md
  - Internals:
      - docs/architecture.md
      - docs/extending.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Fetches nothing from elsewhere.
  features: [content.code.copy, navigation.sections, toc.follow]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # As GitHub's.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            extensions: [docs/mkdocs_hooks.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
