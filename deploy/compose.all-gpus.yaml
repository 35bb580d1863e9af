# A replica on every GPU, unless ROLLOUT_GPUS names some.
services:
  rollout:
    environment:
      # Without ROLLOUT_GPUS this is a name with no value, which leaves the variable as it is in your shell.
      - CUDA_VISIBLE_DEVICES${ROLLOUT_GPUS:+=}${ROLLOUT_GPUS:-}
