# Faster R-CNN on ResNet-50 with torchvision's COCO schedule; it samples at random, so results vary with world size
extends: detection/fcos_r50
model: {detector: faster_rcnn}
optimizer: {lr: 0.02}
