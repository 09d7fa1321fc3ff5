# A server, a producer and three workers. The console is at http://localhost:7420.
#
#   docker compose up --build
#   docker compose up --scale worker=8
#
# Or a cluster of three, on ports 7421 to 7423:
#
#   docker compose --profile cluster up --build node1 node2 node3
#   SERVERS=node1:7420,node2:7420,node3:7420 docker compose up --no-deps producer worker

x-keylane: &keylane
  image: keylane
  init: true
  restart: unless-stopped

x-client: &client
  <<: *keylane
  environment:
    KEYLANE_SERVER: ${SERVERS:-server:7420}
  healthcheck:
    disable: true
  depends_on:
    server:
      condition: service_healthy

x-node: &node
  <<: *keylane
  profiles: [cluster]
  command: serve --insecure --cluster node1:7420,node2:7420,node3:7420
  stop_grace_period: 60s

services:
  server:
    <<: *keylane
    build: &build
      context: .
      args: [BUILD_IMAGE, RUNTIME_IMAGE]
    # Only this stack and this machine can reach it. Anywhere else, use TLS and tokens.
    command: serve --insecure
    ports:
      - 127.0.0.1:${GRPC_PORT:-7420}:7420
      - 127.0.0.1:${HTTP_PORT:-9420}:9420
    volumes:
      - data:/data
    stop_grace_period: 60s

  # Twenty customers, each with one numbered order a second.
  producer:
    <<: *client
    entrypoint: [sh, -c]
    command:
      - |
        n=0
        while n=$$((n + 1)); do
          for c in $$(seq 20); do echo "{\"customer\":\"c$$c\",\"order\":$$n}"; done
          sleep 1
        done | keylane push orders - --key-field customer

  # Prints each order, and takes a moment over it.
  worker:
    <<: *client
    command: [work, orders, --concurrency, "2", --, sh, -c, 'echo "$$(cat)"; sleep 0.2']
    deploy:
      replicas: 3

  node1:
    <<: *node
    build: *build
    ports: ["127.0.0.1:${NODE1_PORT:-7421}:7420"]
    volumes: [node1:/data]

  node2:
    <<: *node
    pull_policy: never
    ports: ["127.0.0.1:${NODE2_PORT:-7422}:7420"]
    volumes: [node2:/data]

  node3:
    <<: *node
    pull_policy: never
    ports: ["127.0.0.1:${NODE3_PORT:-7423}:7420"]
    volumes: [node3:/data]

volumes:
  node1:
  node2:
  node3:
  data:
