# Gives learners and inference NVIDIA GPUs:
# `docker compose -f compose.yaml -f compose.gpu.yaml up --build`.

# Under a tag of its own, so that an image for the CPU is never taken for it.
x-cuda: &cuda
  image: ${COMPOSE_PROJECT_NAME:-qtroupe}:${QTROUPE_TORCH:-cu130}

services:
  keys:
    <<: *cuda
    build:
      args:
        TORCH: ${QTROUPE_TORCH:-cu130}
  learner:
    <<: *cuda
    shm_size: 1gb  # NCCL needs more than Docker's 64 MB
    deploy:
      resources: &gpus
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
  inference:
    <<: *cuda
    deploy:
      resources: *gpus
  coordinator: *cuda
  replay: *cuda
  relay: *cuda
  actor: *cuda
  evaluator: *cuda
  tensorboard: *cuda
