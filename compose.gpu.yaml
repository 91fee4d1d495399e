# Gives the learner NVIDIA GPUs: `docker compose -f compose.yaml -f compose.gpu.yaml up --build`.
services:
  learner:
    shm_size: 1gb  # NCCL needs more than Docker's 64 MB
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
