# Does attention agree with SHAP on sentiment, and which method is the most faithful?
# `data` may be any CSV, TSV, JSON, JSONL or Parquet file with the columns text and label.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english

steps:
  comparison:
    call: compare_methods
    data: sentiment_sample.csv
    methods:
      - shap  # the others are compared with the first
      - lime
      - occlusion
      - integrated_gradients
      - gradient_x_input
      - saliency
      - attention
      - attention_rollout
      - attention_flow
    calls_per_unit: 10
    seed: 0
    save: [json, csv, html, svg]
