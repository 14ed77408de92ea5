# M-Thinker's soft language reward: 0.9 for a right answer, and 0.1 for writing in the question's language.
extends: variants/all-free
reward:
  accuracy: 0.9
  format: 0
  custom: [megatron_polygrpo.rivals:question_language]
