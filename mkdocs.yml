site_name: minicaffe
site_description: Caffe as one pip install, in Python
site_dir: build/site
use_directory_urls: false  # so that it can be read from the disk
strict: true
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
hooks: [docs/site/hooks.py]
watch: [README.md, minicaffe]

theme:
  name: readthedocs
  highlightjs: false  # it would come from another site
extra_css: [docs/site/style.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }  # as on GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            group_by_category: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: README.md
  - docs/installing.md
  - Using it:
      - docs/training.md
      - Fine-tuning: docs/finetune.md
      - docs/data.md
      - docs/predict.md
      - docs/inspecting.md
      - docs/detection.md
      - docs/dropout.md
      - docs/gpu.md
  - Bringing your work:
      - docs/from-caffe.md
      - docs/old-scripts.md
      - docs/forks.md
      - docs/from-opencv.md
      - docs/mxnet.md
      - docs/import-onnx.md
  - Shipping:
      - docs/onnx.md
      - docs/pytorch.md
      - docs/optimize.md
      - docs/precision.md
      - docs/quantize.md
  - Reference:
      - docs/command-line.md
      - docs/python.md
      - docs/site/api.md
      - docs/layers.md
      - docs/formats.md
      - docs/reliability.md
      - docs/performance.md
      - CHANGELOG.md
  - Developing:
      - docs/architecture.md
      - docs/extending.md
      - CONTRIBUTING.md
