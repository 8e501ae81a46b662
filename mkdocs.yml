site_name: oma_features
site_dir: outputs/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/hooks.py]
validation:
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            merge_init_into_class: true
not_in_nav: "*s/*/README.md"
nav:
  - README.md
  - Basics: [docs/conventions.md, docs/models.md, docs/checkpoints.md]
  - Jobs:
      - docs/matching.md
      - docs/reconstruction.md
      - docs/objects.md
      - docs/tasks.md
      - docs/evaluation.md
      - docs/kaggle.md
      - docs/imc2021.md
      - docs/training.md
  - With other tools: [docs/pipelines.md, docs/interop.md, docs/formats.md]
  - Large runs: [docs/scaling.md, docs/reliability.md]
  - Measurements: [zoo/README.md, zoo/corners.md]
  - Reference: [docs/api.md, CHANGELOG.md]
  - Developing: [CONTRIBUTING.md, docs/adding-a-model.md, docs/architecture.md]
