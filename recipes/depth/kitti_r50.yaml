# KITTI's Eigen split with a ResNet-50, on the schedule of BTS
extends: depth/nyu_r50
data:
  root: ???
  depth_scale: 256
  min_depth: 1
  max_depth: 80
  eval_crop: garg
  train_crop: null
  benchmark_crop: true
  train_size: [352, 704]
  rotation: 1
