# detection/small with a transform, a backbone and a loss term from own_detection.py
extends: detection/small
trainer:
  _target_: own_detection.QuietBackground
  loss_weights: {background: 0.1, bbox_regression: 2}
data:
  transform:
    - {_target_: torchvision.transforms.v2.RandomVerticalFlip}
    - {_target_: own_detection.Haze, most: 0.3}
model:
  backbone: {_target_: own_detection.SmallNet}
