seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 2
  logger: false
  enable_checkpointing: false
  # By name, this would be `strategy: safe_ddp`.
  strategy:
    class_path: lightning_safe.SafeDDPStrategy
    init_args:
      stall_seconds: 60
model:
  learning_rate: 0.01
