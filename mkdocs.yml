# The site that `make docs` builds with Zensical.
site_name: trl-shaping
site_description: Reward and advantage shaping for TRL's GRPO

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [extra.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warnings: false, returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start: [index.md, trainers.md, command-line.md, python.md, glossary.md]
  - Choose a method: [diagnosis.md, choosing.md, methods.md, ears.md, vane.md, process-reward.md, results.md]
  - Bring data and rewards: [own-data.md, tasks.md, rewards.md, composing.md, mixed-data.md, agents.md]
  - Scale: [scale.md, async.md, performance.md, papers.md]
  - Look at results: [analysis.md, evaluation.md, sweeps.md]
  - Extend: [own-method.md, architecture.md]
  - Reference:
      - reference/names.md
      - reference/trainers.md
      - reference/methods.md
      - reference/rewards.md
      - reference/jobs.md
      - reference/functional.md
      - reference/metrics.md
      - reference/troubles.md
      - reference/reading.md
      - reference/formats.md
      - reference/compatibility.md
      - reference/benchmarks.md
