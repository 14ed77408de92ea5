# Copy this, fill it in, and name it after a recipe: polygrpo submit qwen2.5-7b cluster.yaml
# docs/first-cluster-job.md explains each key.
cluster:
  account: my-project
  partition: gpu
  time: "04:00:00"
  gpu: h100
  gpus_per_node: 8
  directives: [--qos=normal]
  # container: /scratch/polygrpo.sqsh
  # runtime: pyxis
