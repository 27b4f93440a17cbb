site_name: jaxcal
site_description: Calibrate models and stochastic simulators against data, with intervals.
use_directory_urls: false  # so that the built site also works from a folder

theme:
  name: readthedocs
  highlightjs: false  # it would load a script from the network

nav:
  - Getting started: index.md
  - Guide:
      - Least squares: least-squares.md
      - Counts, limits and dependent noise: measurements.md
      - Calibrating a simulator: calibration.md
      - Predictions and rare events: predictions.md
      - Field data: field-data.md
      - Intervals, statuses and warnings: intervals.md
      - Batches and studies: batches.md
      - GPUs and clusters: devices.md
      - Saving results: saving.md
      - From other tools: migrating.md
  - Reference:
      - Methods: methods.md
      - Limits: limits.md
      - Speed: speed.md
      - Accuracy: accuracy.md
      - File format: format.md
      - API: api.md
  - Contributing:
      - Architecture: architecture.md
      - Runtime: runtime.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
