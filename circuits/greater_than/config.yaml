# Written by mechx. Replay it with: mechx run THIS_FILE --out NEW_FOLDER
format_version: 1
model:
  call: Model
  model: gpt2
  tokenizer: null
  device: null
  dtype: null
  revision: null
  trust_remote_code: false
steps:
  pairs:
    call: tasks.greater_than
    model: {step: model}
    n: 228
    seed: 0
    save: []
  parts:
    call: pairs.split
    self: {step: pairs}
    held_out: 100
    seed: 0
    save: []
  found:
    call: discover
    model: {step: model}
    task: {step: parts.0}
    edges: 50
    shortcuts: false
    vary: false
    metric: kl
    ablation: corrupt
    granularity: qkv
    neurons: null
    steps: 400
    pairs_per_step: null
    seed: 0
    save: []
  circuit:
    call: assess
    model: {step: model}
    task: {step: parts.1}
    circuit: {step: found}
    metrics: null
    ablation: null
    batch_size: null
    save:
    - json
    - svg
    - png
    - html
