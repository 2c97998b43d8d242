# For MARO's workflow, from this folder. Paths are relative to it.
job: cim_trpo
scenario_path: cim_bundle
log_path: runs/cim_trpo/log
main:
  num_episodes: 30
  min_n_sample: 1
  eval_schedule: 10
  num_eval_episodes: 1
  logging:
    stdout: INFO
    file: INFO
rollout:
  logging:
    stdout: INFO
    file: INFO
training:
  mode: simple
  checkpointing:
    path: runs/cim_trpo/checkpoints
    interval: 10
  logging:
    stdout: INFO
    file: INFO
