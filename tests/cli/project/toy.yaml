# A line fitted to points
trainer: toy.Regression
data:
  _target_: toy.Points
  root: .
  count: 22
  batch_size: 8
  shape: [2, 2]
model:
  _target_: toy.Network
  features: ${dataset:features}
optimizer: {_target_: torch.optim.SGD, lr: 0.05, momentum: 0.9}
metrics:
  error: {_target_: torchmetrics.MeanSquaredError}
run: {max_steps: 12, device: cpu, output_dir: run}
