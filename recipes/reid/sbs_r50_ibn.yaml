# Re-identification by FastReID's stronger baseline (He et al. 2020): ResNet-50 with IBN-a at 384x128
extends: reid/bot_r50
trainer:
  triplet_margin: null  # The soft margin.
  triplet_features: embedding
  freeze_steps: 1000
data:
  size: [384, 128]
  images_per_identity: 16
  auto_augment: 0.1
model:
  pretrained: true  # Or the path of IBN-Net's ImageNet weights, from which the published runs start.
  ibn: true
  non_local: true
  pooling: gem
  classifier: circle
scheduler:
  decay: cosine
  hold: 0.5
  milestones: []
run: {max_epochs: 60}
