# BiSeNetV2 from scratch, with four auxiliary heads and hard-pixel mining, as for Cityscapes
trainer:
  _target_: safedist.tasks.segmentation.SegmentationTrainer
  size: ${data.size}
  class_names: ${dataset:class_names}
  aux_weight: 1.0
  hard_pixels: true
  cudnn_benchmark: true
data:
  _target_: safedist.tasks.segmentation.SegmentationData
  root: ???
  num_classes: null
  ignore_index: 255
  size: null
  train_size: [512, 1024]
  zoom: [0.75, 2.0]
  colour_jitter: 0.4
  batch_size: 16
  val_batch_size: 8
  workers: auto
model:
  _target_: safedist.tasks.segmentation.BiSeNetV2
  num_classes: ${dataset:num_classes}
optimizer: {_target_: torch.optim.SGD, lr: 0.05, momentum: 0.9, weight_decay: 5e-4, fused: true}
scheduler:
  _target_: safedist.tasks.schedules.warmup_then_decay
  total_steps: ${steps:total}
  decay: polynomial
  power: 0.9
  warmup_steps: 1000
metrics:
  scores:
    _target_: safedist.tasks.segmentation.SegmentationScores
    class_names: ${dataset:class_names}
run: {max_steps: 150000, eval_every: 5000, checkpoint_every: 1000, monitor: miou, precision: auto, compile: auto}
