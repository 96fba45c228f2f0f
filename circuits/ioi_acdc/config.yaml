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
    call: tasks.ioi
    model: {step: model}
    n: 132
    seed: 0
    save: []
  parts:
    call: pairs.split
    self: {step: pairs}
    held_out: 100
    seed: 0
    save: []
  found:
    call: acdc
    model: {step: model}
    task: {step: parts.0}
    threshold: 0.01
    metric: kl
    ablation: corrupt
    absolute: false
    granularity: qkv
    neuron_threshold: null
    batch_size: null
    save: []
  connected:
    call: found.pruned
    self: {step: found}
    save: []
  circuit:
    call: assess
    model: {step: model}
    task: {step: parts.1}
    circuit: {step: connected}
    metrics: null
    ablation: null
    batch_size: null
    save:
    - json
    - svg
    - png
    - html
