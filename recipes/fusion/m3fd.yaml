# Fusion with detection on M3FD, after E2E-MFD: ResNet-50 and FCOS at 768x1024, balanced every 1,000th step
extends: fusion/small
trainer: {balance_every: 1000, draw_threshold: 0.5, cudnn_benchmark: true}
data:
  split_seed: 0
  size: [768, 1024]
  zoom: [0.8, 1.25]
  batch_size: 8
  val_batch_size: 8
model:
  backbone: resnet50.a1_in1k
  channels: 256
  head_convs: 4
  extra_levels: true
  decoder_channels: 32
optimizer:
  lr: 2e-4
  groups: [{params: "backbone.*", lr_factor: 0.5}]
scheduler: {warmup_steps: 500}
run: {max_steps: null, max_epochs: 36, eval_every: null, checkpoint_every: null, compile: auto}
