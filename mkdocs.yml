site_name: tpu_nb
site_dir: build/site
use_directory_urls: false  # so that the site also works from a folder
theme: readthedocs
hooks: [docs/build_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
- search
- mkdocstrings:
    handlers:
      python:
        paths: [.]
        options:
          extensions: [docs/build_hooks.py:Examples]
          docstring_options: {warn_missing_types: false}  # those of `**options` are in a TypedDict
          filters: ["!^_"]
          heading_level: 2
          members_order: source
          show_root_heading: true
          show_source: false
nav:
- index.md
- glossary.md
- Tutorials: []  # the hooks fill this in
- Working: [cells.md, porting.md, projects.md, debugging.md, files.md, jobs.md, sweeps.md, usage.md, terminal.md, multislice.md, pytorch.md, serving.md, ray.md, storage.md, views.md, logs.md, threads.md, verdicts.md, faults.md, troubleshooting.md]
- Clusters: [clusters.md, here.md, ssh.md, tpu-vms.md, new-cluster.md, gke.md, shapes.md, kueue.md, dynamic-slicing.md]
- Notebooks: [colab.md, workbench.md, binder.md, batch.md]
- Reference: [api.md, benchmarks.md, architecture.md, test-cluster.md, contributing.md]
