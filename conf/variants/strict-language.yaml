# M-Thinker's strict reward: -1 for the wrong language or format, and otherwise accuracy.
extends: variants/all-free
reward:
  accuracy: 0
  format: 0
  custom: [megatron_polygrpo.rivals:strict_language]
