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
  - Start: [index.md, glossary.md]
  - Train with a method: [trainers.md, command-line.md, ears.md, process-reward.md, vane.md, methods.md, own-data.md, agents.md]
  - Compose rewards: [composing.md, rewards.md, mixed-data.md]
  - Diagnose a run: [diagnosis.md, choosing.md, analysis.md]
  - Scale: [scale.md, async.md, performance.md]
  - Compare: [evaluation.md, sweeps.md, results.md, papers.md]
  - Extend: [own-method.md, architecture.md]
  - Reference:
      - reference/names.md
      - reference/commands.md
      - reference/tasks.md
      - reference/methods.md
      - reference/rewards.md
      - reference/metrics.md
      - reference/troubles.md
      - reference/reading.md
      - reference/formats.md
      - reference/compatibility.md
      - reference/speedups.md
      - reference/benchmarks.md
      - reference/api.md
