- id: feedline-validate
  name: feedline validate
  description: Check Feedline specs. Needs no data, GPU or torch.
  entry: feedline validate
  args: [.]
  language: python
  types: [yaml]
  # An edit to one fragment can break every spec that uses it, so all are checked.
  pass_filenames: false
  # --no-deps leaves torch out, and so all that validation imports is listed. A package is pinned
  # where another version might need something that the list lacks.
  additional_dependencies:
    - --no-deps
    - hydra-core==1.3.8
    - omegaconf==2.3.1
    - pydantic==2.14.4
    - pydantic-core==2.50.5
    - typer==0.29.5
    - annotated-doc
    - annotated-types
    - antlr4-python3-runtime==4.9.3
    - colorama
    - filelock
    - numpy
    - packaging
    - pyyaml
    - shellingham
    - typing-extensions
    - typing-inspection
