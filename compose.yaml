# One container for each role: `docker compose up --build`. docs/cluster.md lists the variables.
name: qtroupe

x-service: &service
  image: ${COMPOSE_PROJECT_NAME:-qtroupe}:cpu
  pull_policy: never
  init: true

x-role: &role
  <<: *service
  command: >-
    "${QTROUPE_CONFIG:-cartpole}"
    ${QTROUPE_OVERRIDES:-}
    actors.count=${QTROUPE_ACTORS:-1}
    replay.shards=${QTROUPE_SHARDS:-1}
    learner.count=${QTROUPE_LEARNERS:-1}
    learner.relays=${QTROUPE_RELAYS:-0}
    ${QTROUPE_INFERENCE:+actors.inference=remote}
    inference.count=${QTROUPE_INFERENCE:-1}
    cluster.coordinator=tcp://coordinator:7700
    cluster.key_file=/keys/qtroupe.key
    --run-dir "/runs/${QTROUPE_RUN:-run}"
  volumes:
    - runs:/runs
    - keys:/keys:ro
    - type: bind
      source: ${QTROUPE_WORKSPACE:-./examples}
      target: /workspace
      read_only: true
  depends_on:
    keys: {condition: service_completed_successfully}
    # Not `service_healthy`: the coordinator of a finished run leaves before its first check.
    coordinator: {condition: service_started}
  # A finished run exits with 0 and stays down. The bound ends the loop on a bad config.
  restart: on-failure:${QTROUPE_RESTARTS:-10}
  stop_grace_period: 30s

# On SIGTERM a learner ends its update, within cluster.timeout, and saves. So does replay, and the
# coordinator waits for both.
x-save-time: &save-time ${QTROUPE_SAVE_TIME:-15m}

x-health: &health
  interval: 30s
  timeout: 1m  # Python starts slowly beside a role that takes all of its container's CPU
  retries: 3
  start_period: 2m

services:
  keys:
    <<: *service
    # Only here, so that the image is built once and not for each service.
    build:
      context: .
      args:
        EXTRAS: ${QTROUPE_EXTRAS:-all}
    entrypoint: [sh, -c, test -e /keys/qtroupe.key || qtroupe keygen /keys/qtroupe.key]
    volumes: [keys:/keys]
    network_mode: none
    restart: "no"

  coordinator:
    <<: *role
    entrypoint: [qtroupe, coordinator]
    stop_grace_period: *save-time
    depends_on:
      keys: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: qtroupe status tcp://coordinator:7700 --key-file /keys/qtroupe.key --check coordinator

  replay:
    <<: *role
    entrypoint: [qtroupe, replay]
    stop_grace_period: *save-time
    deploy:
      replicas: ${QTROUPE_SHARDS:-1}
    healthcheck:
      <<: *health
      test: qtroupe status tcp://coordinator:7700 --key-file /keys/qtroupe.key --check replay

  learner:
    <<: *role
    entrypoint: [qtroupe, learner]
    stop_grace_period: *save-time
    deploy:
      replicas: ${QTROUPE_LEARNERS:-1}
    healthcheck:
      <<: *health
      test: qtroupe status tcp://coordinator:7700 --key-file /keys/qtroupe.key --check learner

  relay:
    <<: *role
    entrypoint: [qtroupe, relay]
    deploy:
      replicas: ${QTROUPE_RELAYS:-0}
    healthcheck:
      <<: *health
      test: qtroupe status tcp://coordinator:7700 --key-file /keys/qtroupe.key --check relay

  inference:
    <<: *role
    entrypoint: [qtroupe, inference]
    deploy:
      replicas: ${QTROUPE_INFERENCE:-0}
    healthcheck:
      <<: *health
      test: qtroupe status tcp://coordinator:7700 --key-file /keys/qtroupe.key --check inference

  # QTROUPE_ACTORS sets the slots. `--scale actor=N` fills some, and those beyond wait as spares.
  actor:
    <<: *role
    entrypoint: [qtroupe, actor]
    shm_size: ${QTROUPE_SHM_SIZE:-1gb}  # for actors.workers. Only what a pool uses takes memory.
    deploy:
      replicas: ${QTROUPE_ACTORS:-1}
    healthcheck:
      <<: *health
      test: qtroupe status tcp://coordinator:7700 --key-file /keys/qtroupe.key --check actor

  evaluator:
    <<: *role
    entrypoint: [qtroupe, evaluator]
    healthcheck:
      <<: *health
      test: qtroupe status tcp://coordinator:7700 --key-file /keys/qtroupe.key --check evaluator

  tensorboard:
    <<: *service
    entrypoint: [tensorboard, --logdir=/runs, --host=0.0.0.0, --port=6006, --load_fast=false]
    volumes: [runs:/runs:ro]
    # It has no authentication, so only this host may reach it.
    ports: ["127.0.0.1:${QTROUPE_TENSORBOARD_PORT:-6006}:6006"]
    restart: on-failure:3
    healthcheck:
      <<: *health
      test: python -c "import socket; socket.create_connection(('127.0.0.1', 6006), 5)"

volumes:
  runs:
  keys:
