# The demo on a drawn set of three batches an epoch
extends: demo
data: {root: data, size: [32, 32], batch_size: 4, images_per_identity: 2}
model: {_target_: narrow.Narrow, num_identities: "${dataset:num_identities}"}
run: {max_steps: 5, log_every: 1}
