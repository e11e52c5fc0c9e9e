# Infrared and visible fusion with detection from a few dozen pairs, in minutes on a CPU: ResNet-18 at 240x320
trainer:
  _target_: safedist.tasks.fusion.FusionTrainer
  size: ${data.size}
  class_names: ${dataset:class_names}
  category_ids: ${dataset:category_ids}
  draw_threshold: 0.4
  balance_every: 1
  fusion_weight: 1.0
  box_weight: 5.0
data:
  _target_: safedist.tasks.fusion.FusionData
  root: ???
  split_seed: null  # Pairs are usually frames of a video, and a random split would put neighbours on both sides.
  size: [240, 320]
  zoom: [0.8, 1.5]
  flip: 0.5
  batch_size: 3
  val_batch_size: 4
  workers: auto
model:
  _target_: safedist.tasks.fusion.FusionModel
  num_classes: ${dataset:num_classes}
  backbone: resnet18.a1_in1k
  pretrained: true
  detector: fcos
  channels: 64
  head_convs: 2
  extra_levels: false
  decoder_channels: 16
optimizer:
  _target_: torch.optim.AdamW
  lr: 2e-3
  weight_decay: 0.05
  fused: true
  groups: [{params: "backbone.*", lr_factor: 0.25}]
scheduler:
  _target_: safedist.tasks.schedules.warmup_then_decay
  total_steps: ${steps:total}
  decay: cosine
  warmup_steps: 15
metrics:
  scores:
    _target_: safedist.tasks.fusion.FusionScores
    class_names: ${dataset:class_names}
run: {max_steps: 200, max_grad_norm: 10, eval_every: 100, checkpoint_every: 100, monitor: ap, precision: auto}
