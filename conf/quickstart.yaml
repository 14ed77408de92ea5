# SmolLM2-135M learns sums in five languages, on two CPU cores. It can do them in English already.
extends: smollm2-135m  # which is all that holds when you give your own data.train
data:
  train: ${shipped:sums.jsonl}  # 56 sums and products in five languages, from model-written templates
for_its_own_data:
  data:
    validation: ${shipped:sums-held-out.jsonl}  # 30 others
  prompt:
    template: "{question}{instruction}"
    instruction: " In {language}."
    # Unaided, this model neither keeps to a language nor writes the format.
    prefix: {en: "The working is:", de: "Die Rechnung ist:", fr: "Le calcul est :", es: "La cuenta es:", sw: "Hesabu ni hii:"}
    examples:
      - question: What is 4 times 2?
        response: |-
          [Thinking]
          The working is: 4 * 2 = 8.
          #### 8
      - question: What is 6 plus 3?
        response: |-
          [Thinking]
          The working is: 6 + 3 = 9.
          #### 9
  method:
    languages: [en, de, fr, es, sw]
    beta: 0
  reward:
    min_thinking: 10
    format: 0  # in a group that is all wrong, it would reward the tidy wrong answers, and end the search for a right one
  train:
    steps: 15
    questions_per_step: 8
    micro_batch_tokens: 2048
  rollout:
    temperature: 1.0
    max_new_tokens: 24
  eval:
    benchmarks: sums=${shipped:sums-held-out.jsonl}
    max_new_tokens: 24
  checkpoint:
    every: 15
