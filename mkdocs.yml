site_name: torchstab
theme:
  name: material
  font: false
hooks:
  - docs/assemble_source.py
exclude_docs: "*.py"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/api]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
markdown_extensions:
  - tables
  - pymdownx.superfences
nav:
  - Getting started: index.md
  - Reading the dashboard: dashboard.md
  - Choosing a stopping rule: stopping.md
  - Stopping benchmark: stopping-benchmark.md
  - Optimizers: optimizers.md
  - Your own loop: own-loop.md
  - Your own images: train.md
  - Supported set-ups: setups.md
  - Theory: theory.md
  - The papers' experiments: reproductions.md
  - Performance: performance.md
  - API reference: api.md
  - Architecture: architecture.md
