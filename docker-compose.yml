# A server, a producer and three workers. The web page is at http://localhost:9420.
#
#   docker compose up --build
#   docker compose up --scale worker=8

x-keylane: &keylane
  image: keylane
  init: true
  restart: unless-stopped

x-client: &client
  <<: *keylane
  environment:
    KEYLANE_SERVER: server:7420
  healthcheck:
    disable: true
  depends_on:
    server:
      condition: service_healthy

services:
  server:
    <<: *keylane
    build:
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

volumes:
  data:
