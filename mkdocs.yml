site_name: tensorconv
theme: readthedocs
strict: true
nav:
  - index.md
  - Nested data: [structures.md, migrating.md, conversion.md, libraries.md, batching.md, columns.md, loading.md, recipes.md]
  - Kernels: [tensors.md, extending.md, signatures.md, tracing.md, specialize.md]
  - Reference: [guarantees.md, benchmarks.md, architecture.md, api.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            members_order: __all__
            docstring_options: { warn_missing_types: false }
