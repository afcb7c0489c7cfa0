site_name: censjax
site_description: Regression with censored or missing data, on JAX
# Plain file names let the built site be read from a folder too.
use_directory_urls: false
exclude_docs: |
  *.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      # Headings get the anchors that GitHub gives them, so that links work in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/exposure.md
      - tutorials/top-coding.md
      - tutorials/missing-outcomes.md
  - Fitting a model:
      - choosing.md
      - formulas.md
      - censored.md
      - more-censoring.md
      - flexible.md
      - survival.md
      - imputation.md
      - sel.md
      - designs.md
      - effects.md
  - Reporting it:
      - results.md
      - tables-and-plots.md
  - Going further:
      - files-and-cli.md
      - as-function.md
      - core.md
      - simulation.md
      - scaling-out.md
      - migrating.md
  - Methods and evidence:
      - censored-methods.md
      - censored-simulations.md
      - sel-methods.md
      - sel-simulations.md
      - replications.md
      - performance.md
      - architecture.md
  - Reference:
      - api.md
      - reference/fits.md
      - reference/results.md
      - reference/tables.md
      - reference/tools.md
      - reference/simulation.md
      - reference/core.md
      - reference/errors.md
