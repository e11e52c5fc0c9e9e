# NYU Depth v2 with a ResNet-50, on the schedule of BTS
trainer:
  _target_: safedist.tasks.depth.DepthTrainer
  size: ${data.size}
  depth_scale: ${data.depth_scale}
  variance_focus: 0.85
  flip_average: false
  cudnn_benchmark: true
data:
  _target_: safedist.tasks.depth.DepthData
  root: ???
  depth_scale: 1000
  min_depth: 0.1
  max_depth: 10
  eval_min_depth: 0.001
  eval_crop: nyu
  train_crop: ${data.eval_crop}  # Frames from another camera need neither.
  size: null
  train_size: [416, 544]
  rotation: 2.5
  colour_jitter: 0.2
  batch_size: 16
  val_batch_size: 16
  workers: auto
model:
  _target_: safedist.tasks.depth.DepthModel
  backbone: resnet50.a1_in1k
  pretrained: true
  normalisation: backbone
  channels: 256
  max_depth: ${data.max_depth}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-4, weight_decay: 0.01, fused: true}
scheduler:
  _target_: safedist.tasks.schedules.warmup_then_decay
  total_steps: ${steps:total}
  decay: polynomial
  power: 0.9
  final: 0.1
metrics:
  scores:
    _target_: safedist.tasks.depth.DepthScores
    max_depth: ${data.max_depth}
run: {max_epochs: 50, monitor: abs_rel, monitor_mode: min, precision: auto, compile: auto}
