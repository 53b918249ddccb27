# Sums of two numbers below 1000, asked and scored as lm_eval's GSM8K is.
task: sums
custom_dataset: !function questions.generate
output_type: generate_until
fewshot_split: train
test_split: test
doc_to_text: "Question: What is {{a}} + {{b}}?\nAnswer:"
doc_to_target: "The sum is {{a + b}}."
generation_kwargs:
  until: ["Question:"]
  do_sample: false
  temperature: 0.0
filter_list:
  - name: last-number
    filter:
      - {function: regex, regex_pattern: "([0-9]+)", group_select: -1}
      - {function: take_first}
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    regexes_to_ignore: ["[^0-9]"]
metadata:
  version: 1.0
