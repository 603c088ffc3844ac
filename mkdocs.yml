site_name: torchstab
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
hooks:
  - docs/assemble_source.py
exclude_docs: "*.py"
plugins:
  - search:
      # Also split at CamelCase and at punctuation, so that EarlyStopping and --resume are found.
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)|&[lg]t;|(?!\b)(?=[A-Z][a-z])'
  - mkdocstrings:
      handlers:
        python:
          paths: [build/api]
          options:
            extensions: [docs/callback_arguments.py]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
extra_css: [narrow_tables.css]
extra_javascript: [search_options.js]
markdown_extensions:
  - tables
  - pymdownx.superfences
nav:
  - Getting started: index.md
  - Tasks:
      - Stop without a validation set: stopping.md
      - Estimate test accuracy: estimate.md
      - Find wrong labels: wrong-labels.md
      - Calibrate and abstain: calibrate.md
      - Compare optimizers: compare.md
      - Tune with Optuna: tuning.md
      - Fine-tune with Hugging Face: huggingface.md
      - From a folder of images to predictions: train.md
      - Use your own loop: own-loop.md
      - Read the dashboard: dashboard.md
  - Reference:
      - Supported set-ups: setups.md
      - Data and loaders: data.md
      - Losses: losses.md
      - Side effects: isolation.md
      - Libraries: libraries.md
      - Optimizers: optimizers.md
      - Theory: theory.md
      - API: api.md
      - Architecture: architecture.md
  - Measurements:
      - Stopping: stopping-benchmark.md
      - The audit: audit-benchmark.md
      - Time and memory: performance.md
      - The papers' experiments: reproductions.md
