# The indirect-object circuit of a Llama-style model with grouped queries.
model: HuggingFaceTB/SmolLM2-135M

steps:
  pairs: {call: tasks.ioi, n: 164, seed: 0, save: []}
  parts: {call: pairs.split, held_out: 100, save: []}  # parts.0 to search on, parts.1 to test on
  found: {call: discover, task: {step: parts.0}, edges: 300, save: []}
  circuit: {call: assess, task: {step: parts.1}, circuit: {step: found}, save: [json, svg, png, html]}
