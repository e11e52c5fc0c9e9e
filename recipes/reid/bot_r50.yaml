# Re-identification by the Bag of Tricks (Luo et al. 2019): ResNet-50 at 256x128
trainer:
  _target_: safedist.tasks.reid.ReidTrainer
  size: ${data.size}
  label_smoothing: 0.1
  triplet_margin: 0.3
  triplet_features: pooled
  cudnn_benchmark: true
data:
  _target_: safedist.tasks.reid.ReidData
  root: ???
  size: [256, 128]
  batch_size: 64
  images_per_identity: 4
  val_batch_size: 128
  workers: auto
  reduced_decoding: true
  pad: 10
  flip: 0.5
  erase: 0.5
model:
  _target_: safedist.tasks.reid.ReidModel
  num_identities: ${dataset:num_identities}
  backbone: resnet50.a1_in1k
  pretrained: true
  normalisation: backbone
  last_stride: 1
  pooling: average
  classifier: linear
optimizer: {_target_: torch.optim.Adam, lr: 3.5e-4, weight_decay: 5e-4, fused: true}
scheduler:
  _target_: safedist.tasks.schedules.warmup_then_decay
  total_steps: ${steps:total}
  decay: steps
  milestones: [0.333333, 0.75]  # Epochs 40 and 90 of 120.
  warmup_steps: 2000
  warmup_from: 0.1
metrics:
  scores: {_target_: safedist.tasks.reid.ReidScores}
run: {max_epochs: 120, eval_every: 2000, monitor: map, precision: auto, compile: auto}
