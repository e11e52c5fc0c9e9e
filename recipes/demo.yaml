# A first run: re-identification of small drawn figures, in half a minute on a CPU, with no download
extends: reid/small
data:
  root: {_target_: safedist.tasks.reid.draw_demo_set, folder: demo-data}
  size: [64, 32]
  pad: 2
  erase: 0
  workers: 0
model:
  backbone: test_resnet  # timm's smallest ResNet.
  pretrained: false
  normalisation: imagenet
optimizer: {lr: 5e-3}
scheduler: {warmup_steps: 15}
run: {device: cpu, max_steps: 150, eval_every: 30, checkpoint_every: 75, log_every: 15}
