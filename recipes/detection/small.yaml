# Detection from a few hundred labelled images, in minutes on a CPU: FCOS on ResNet-18 at 256x320
trainer:
  _target_: safedist.tasks.detection.DetectionTrainer
  size: ${data.size}
  class_names: ${dataset:class_names}
  category_ids: ${dataset:category_ids}
  draw_threshold: 0.5
data:
  _target_: safedist.tasks.detection.DetectionData
  root: ???
  size: [256, 320]
  zoom: [0.75, 1.25]
  flip: 0.5
  batch_size: 4
  val_batch_size: 8
  workers: auto
  reduced_decoding: true
model:
  _target_: safedist.tasks.detection.DetectionModel
  num_classes: ${dataset:num_classes}
  backbone: resnet18.a1_in1k
  pretrained: true
  detector: fcos
  channels: 64
  head_convs: 2
  extra_levels: false
optimizer:
  _target_: torch.optim.AdamW
  lr: 1e-3
  weight_decay: 0.05
  fused: true
  groups: [{params: "backbone.*", lr_factor: 0.5}]
scheduler:
  _target_: safedist.tasks.schedules.warmup_then_decay
  total_steps: ${steps:total}
  decay: cosine
  warmup_steps: 30
metrics:
  scores:
    _target_: safedist.tasks.detection.DetectionScores
    class_names: ${dataset:class_names}
run: {max_steps: 400, max_grad_norm: 10, eval_every: 200, checkpoint_every: 200, monitor: ap, precision: auto}
