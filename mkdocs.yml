site_name: surestep
site_description: Trust-region reinforcement learning for your own simulator
strict: true
use_directory_urls: false  # so that site/index.html also opens without a server
hooks: [tools/site_hooks.py]
extra_css: [site.css]
extra:
  generator: false
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # the site loads nothing from the network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: teal }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal }

markdown_extensions:
  - tables
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            line_length: 80
            members_order: source
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Which algorithm?: which-algorithm.md
      - Terms: terms.md
  - Your simulator:
      - Your own environment: environments.md
      - Observations and actions: spaces.md
      - Batched simulators: batched.md
      - C, C++ and Fortran solvers: serve.md
      - Several agents: multi-agent.md
      - Your own loop: own-loop.md
      - Starting from your controller: from-a-controller.md
      - Limits to keep: limits.md
  - Running:
      - Training and resuming: runs.md
      - Evaluating: evaluating.md
      - When it does not learn: diagnostics.md
      - Reports: report.md
      - Seeds and tuning: sweep.md
      - A Ray cluster: ray.md
      - Exporting a policy: export.md
  - Extending:
      - Networks and GPUs: networks.md
      - Your own algorithm: own-algorithm.md
      - Architecture: architecture.md
  - Moving over:
      - Stable-Baselines3 and others: moving-over.md
      - smarties: smarties.md
      - MARO: maro.md
      - Upgrading to 0.2: upgrading.md
  - Algorithms:
      - TRPO: trpo.md
      - NPG: npg.md
      - PPO: ppo.md
      - Soft TRPO: soft-trpo.md
      - SAC: sac.md
      - Replay and ReF-ER: refer.md
      - V-RACER: vracer.md
      - RACER: racer.md
      - DDPG: ddpg.md
      - NAF: naf.md
      - DQN: dqn.md
      - ACER: acer.md
      - CMA: cma.md
  - Results:
      - Benchmarks: benchmarks.md
      - Atari: atari.md
      - The tape tasks: tape-tasks.md
  - Reference:
      - Python API: python.md
      - Commands: commands.md
      - Settings: settings.md
      - Files and metrics: files.md
      - The protocol of serve: protocol.md
