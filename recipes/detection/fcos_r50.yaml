# FCOS on ResNet-50 with torchvision's COCO schedule
trainer:
  _target_: safedist.tasks.detection.DetectionTrainer
  size: ${data.size}
  class_names: ${dataset:class_names}
  category_ids: ${dataset:category_ids}
  draw_threshold: 0.5
  cudnn_benchmark: true
data:
  _target_: safedist.tasks.detection.DetectionData
  root: ???
  size: [1024, 1024]  # A 4:3 photograph becomes 768x1024, either way up; torchvision makes it 800x1066.
  zoom: [1.0, 1.0]
  flip: 0.5
  batch_size: 16
  val_batch_size: 16
  workers: auto
  reduced_decoding: true
model:
  _target_: safedist.tasks.detection.DetectionModel
  num_classes: ${dataset:num_classes}
  backbone: resnet50.a1_in1k
  pretrained: true
  detector: fcos
  channels: 256
  freeze_batch_norm: ${model.pretrained}  # A new backbone has no statistics to keep.
  frozen: ["backbone.conv1.*", "backbone.layer1.*"]
optimizer: {_target_: torch.optim.SGD, lr: 0.01, momentum: 0.9, weight_decay: 1e-4, fused: true}
scheduler:
  _target_: safedist.tasks.schedules.warmup_then_decay
  total_steps: ${steps:total}
  decay: steps
  milestones: [0.6154, 0.8462]  # Epochs 16 and 22 of 26.
  warmup_steps: 1000
  warmup_from: 0.001
metrics:
  scores:
    _target_: safedist.tasks.detection.DetectionScores
    class_names: ${dataset:class_names}
run: {max_epochs: 26, monitor: ap, precision: auto, compile: auto}
