# A sound project, until a fault is planted in it
trainer: {_target_: tests.diagnosis.planted.Regression}
data: {_target_: tests.diagnosis.planted.Points}
model: {_target_: tests.diagnosis.planted.Network}
optimizer: {_target_: torch.optim.SGD, lr: 0.05, momentum: 0.9}
metrics:
  error: {_target_: torchmetrics.MeanSquaredError}
  spread: {_target_: torchmetrics.MeanMetric}
run: {max_steps: 3, split_check: 'off'}
