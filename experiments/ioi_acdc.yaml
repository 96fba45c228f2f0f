# Find the indirect-object circuit in GPT-2 with ACDC, and test it on pairs that the search did not see.
model: gpt2

steps:
  pairs: {call: tasks.ioi, n: 132, seed: 0, save: []}
  parts: {call: pairs.split, held_out: 100, save: []}  # parts.0 to search on, parts.1 to test on
  found: {call: acdc, task: {step: parts.0}, threshold: 0.01, metric: kl, save: []}
  connected: {call: found.pruned, save: []}
  circuit: {call: assess, task: {step: parts.1}, circuit: {step: connected}, save: [json, svg, png, html]}
