trainer:
  _target_: safedist.tasks.reid.ReidTrainer
  size: [32, 32]
  label_smoothing: 0.1
  triplet_margin: 0.3
  triplet_features: pooled
data:
  _target_: safedist.tasks.reid.ReidData
  root: data
  size: [32, 32]
  batch_size: 4
  images_per_identity: 2
  val_batch_size: 64
  workers: 0
  pad: 2
  flip: 0.5
  erase: 0
model: {_target_: narrow.Narrow, num_identities: 6}
optimizer: {_target_: torch.optim.Adam, lr: 0.005, weight_decay: 0.0005, fused: true}
scheduler: {_target_: safedist.tasks.schedules.warmup_then_decay, total_steps: 5, decay: cosine, warmup_steps: 15}
metrics:
  scores: {_target_: safedist.tasks.reid.ReidScores}
run: {max_steps: 5, eval_every: 30, checkpoint_every: 75, monitor: map, device: cpu, log_every: 1, output_dir: run}
import_paths: [.]
follows: {trainer.size: data.size, scheduler.total_steps: 'steps:total'}
# The data as it was read: {"split": "the folders bounding_box_train, query, bounding_box_test", "train": 12, "val": 20, "order": "ba8776d012ef0643"}
