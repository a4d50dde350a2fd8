site_name: dubio
site_dir: build/site
exclude_docs: "*.py"
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            docstring_options: { warnings: false }
nav:
  - index.md
  - Guides: [tables.md, your-model.md, time.md, loans.md, networks.md, maps.md, layers.md, gaussian-processes.md, decisions.md]
  - Examples: [gp-examples.md, heart.md, pretrained.md, from-tfp.md]
  - Running it: [files.md, serving.md, scale.md]
  - Background: [glossary.md, concepts.md, fitting.md, choosing.md, benchmarks.md, architecture.md]
  - reference.md
