# Depth from a few hundred RGB-D frames, in minutes on a CPU: ResNet-18 at 192x256
trainer:
  _target_: safedist.tasks.depth.DepthTrainer
  size: ${data.size}
  depth_scale: ${data.depth_scale}
  variance_focus: 0.85
  flip_average: true
data:
  _target_: safedist.tasks.depth.DepthData
  root: ???
  depth_scale: 1000
  min_depth: 0.1
  max_depth: 10
  size: [192, 256]
  train_size: [160, 224]
  zoom: [0.9, 1.2]
  rotation: 5
  colour_jitter: 0.3
  batch_size: 8
  val_batch_size: 8
  workers: auto
model:
  _target_: safedist.tasks.depth.DepthModel
  backbone: resnet18.a1_in1k
  pretrained: true
  normalisation: backbone
  channels: 64
  max_depth: ${data.max_depth}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-3, weight_decay: 0.01, fused: true}
scheduler:
  _target_: safedist.tasks.schedules.warmup_then_decay
  total_steps: ${steps:total}
  decay: polynomial
  warmup_steps: 20
metrics:
  scores:
    _target_: safedist.tasks.depth.DepthScores
    max_depth: ${data.max_depth}
run: {max_steps: 300, eval_every: 100, checkpoint_every: 100, monitor: abs_rel, monitor_mode: min, precision: auto}
