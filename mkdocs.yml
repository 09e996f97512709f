site_name: arraynode
site_dir: build/manual
use_directory_urls: false  # so that the pages open from a folder
theme:
  name: mkdocs
  highlightjs: false  # it would be fetched from a CDN

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - mkdocs-click
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_labels: false
            show_attribute_values: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]

nav:
  - Start: index.md
  - changelog.md
  - Guides:
      - guides/shell.md
      - guides/python.md
      - guides/other-tools.md
      - guides/changes.md
      - guides/failures.md
      - guides/one-item.md
      - guides/sizes.md
      - guides/debugging.md
      - guides/logging-out.md
      - guides/large-array.md
      - guides/pools.md
      - guides/slurm.md
      - guides/whole-node.md
      - guides/kubernetes.md
      - guides/runbook.md
      - guides/chaining.md
      - guides/reshaping.md
      - guides/orchestrators.md
      - guides/embedding.md
      - guides/function-tasks.md
      - guides/events.md
  - Reference:
      - reference/commands.md
      - reference/cli.md
      - reference/report.md
      - reference/items.md
      - reference/raw-containers.md
      - reference/documents.md
      - reference/freshness.md
      - reference/cache.md
      - reference/api.md
      - reference/python.md
      - reference/embedding.md
      - reference/workflows.md
      - reference/testing.md
      - reference/local-processes.md
      - reference/workers.md
      - reference/kubernetes.md
      - reference/pods.md
      - reference/slurm.md
      - reference/controller.md
      - reference/pools.md
      - reference/agents.md
      - reference/agent-routing.md
      - reference/flyte.md
      - reference/flyteadmin.md
      - reference/backends.md
  - Internals:
      - internals/architecture.md
      - internals/promises.md
      - internals/performance.md
      - CONTRIBUTING.md
