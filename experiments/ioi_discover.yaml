# The best indirect-object circuit that mechx can find in GPT-2, at the size and on the pairs of ioi_acdc.yaml.
model: gpt2

steps:
  pairs: {call: tasks.ioi, n: 132, seed: 0, save: []}
  parts: {call: pairs.split, held_out: 100, save: []}  # parts.0 to search on, parts.1 to test on
  found: {call: discover, task: {step: parts.0}, edges: 245, save: []}
  circuit: {call: assess, task: {step: parts.1}, circuit: {step: found}, save: [json, svg, png, html]}
