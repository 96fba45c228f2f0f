# How GPT-2 continues a list of words that it has seen before.
model: gpt2

steps:
  pairs: {call: tasks.induction, n: 228, seed: 0, save: []}
  parts: {call: pairs.split, held_out: 100, save: []}  # parts.0 to search on, parts.1 to test on
  found: {call: discover, task: {step: parts.0}, edges: 250, shortcuts: false, save: []}
  circuit: {call: assess, task: {step: parts.1}, circuit: {step: found}, save: [json, svg, png, html]}
