# Segmentation from a few hundred labelled images, in minutes on a CPU: ResNet-18 at 288x384
trainer:
  _target_: safedist.tasks.segmentation.SegmentationTrainer
  size: ${data.size}
  class_names: ${dataset:class_names}
  aux_weight: 0.4
  hard_pixels: true
data:
  _target_: safedist.tasks.segmentation.SegmentationData
  root: ???
  num_classes: null
  ignore_index: 255
  size: [288, 384]
  train_size: [192, 192]
  zoom: [0.7, 1.4]
  colour_jitter: 0.3
  batch_size: 8
  val_batch_size: 8
  workers: auto
model:
  _target_: safedist.tasks.segmentation.SegmentationModel
  num_classes: ${dataset:num_classes}
  backbone: resnet18.a1_in1k
  pretrained: true
  normalisation: backbone
  channels: 64
optimizer: {_target_: torch.optim.AdamW, lr: 2e-3, weight_decay: 0.01, fused: true}
scheduler:
  _target_: safedist.tasks.schedules.warmup_then_decay
  total_steps: ${steps:total}
  decay: polynomial
  warmup_steps: 20
metrics:
  scores:
    _target_: safedist.tasks.segmentation.SegmentationScores
    class_names: ${dataset:class_names}
run: {max_steps: 400, eval_every: 100, checkpoint_every: 100, monitor: miou, precision: auto}
