site_name: olympus_obs
site_dir: build/site
strict: true
use_directory_urls: false # So that the pages open from the disk too. Search needs a server.
exclude_docs: |
  /hooks.py
  /examples/
  __pycache__/
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight: {default_lang: python}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            extensions: ["docs/hooks.py:CodeInDocstrings"]
            docstring_options: {warnings: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - any-script.md
      - health.md
      - loops.md
      - metrics.md
      - logging.md
      - checkpoints.md
      - search.md
      - results.md
      - distributed.md
      - configuration.md
      - other-loops.md
      - extending.md
  - Look up:
      - reference.md
      - formats.md
      - examples.md
      - migrating.md
      - performance.md
      - architecture.md
      - changelog.md
