# Re-identification from a few hundred images, in minutes on a CPU: ResNet-18 at 96x96
trainer:
  _target_: safedist.tasks.reid.ReidTrainer
  size: ${data.size}
  label_smoothing: 0.1
  triplet_margin: 0.3
  triplet_features: pooled
data:
  _target_: safedist.tasks.reid.ReidData
  root: ???
  size: [96, 96]
  batch_size: 32
  images_per_identity: 4
  val_batch_size: 64
  workers: auto
  reduced_decoding: true
  pad: 6
  flip: 0.5
  erase: 0.5
model:
  _target_: safedist.tasks.reid.ReidModel
  num_identities: ${dataset:num_identities}
  backbone: resnet18.a1_in1k
  pretrained: true
  normalisation: backbone
  last_stride: 2
optimizer: {_target_: torch.optim.Adam, lr: 1e-3, weight_decay: 5e-4, fused: true}
scheduler:
  _target_: safedist.tasks.schedules.warmup_then_decay
  total_steps: ${steps:total}
  decay: cosine
  warmup_steps: 30
metrics:
  scores: {_target_: safedist.tasks.reid.ReidScores}
run: {max_steps: 400, eval_every: 100, checkpoint_every: 100, monitor: map, precision: auto}
